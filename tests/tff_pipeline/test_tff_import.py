import os
import subprocess
import sys

import keras
import pytest

from pocketfed import PocketfedError, extras, tff

SCRIPT = """
import importlib.util, sys, types
sys.modules["vizier"] = mine = types.ModuleType("vizier")
from pocketfed import tff
import keras
assert sys.modules.pop("vizier") is mine
left = [name for name, module in sys.modules.items() if type(module).__name__ == "_Placeholder"]
print(keras.backend.backend(), tff.__version__, left)
"""


def test_tff_imports_whatever_keras_is_set_to_and_leaves_no_placeholder(tmp_path):
    (tmp_path / "keras.json").write_text('{"backend": "torch"}')
    settings = {"KERAS_HOME": str(tmp_path), "KERAS_BACKEND": "jax", "TF_USE_LEGACY_KERAS": "1"}
    done = subprocess.run(
        [sys.executable, "-P", "-c", SCRIPT], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.stdout == "tensorflow 0.87.0 []\n", done.stderr
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr


def test_keras_that_already_runs_on_another_backend_is_refused(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(PocketfedError, match=r"running on torch.*KERAS_BACKEND=tensorflow"):
        extras.require("workstation")


def test_the_parts_of_tff_that_are_left_out_say_so():
    with pytest.raises(PocketfedError, match="tensorflow_privacy"):
        tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 10.0, 1.0)
