"""A lack of memory or disk space is reported as that, and nothing else is."""

import errno
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from pocketfed.cli.main import main
from pocketfed.core.errors import PocketfedError, ResourceError, explained
from pocketfed.core.files import new_folder, read_npz, write_atomically
from tests.support.experiments import unequal_experiment

SQUEEZED = r"""
import os, re, resource
from pathlib import Path
import numpy as np
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.runtime.litert import installed_runtime
from pocketfed.runtime.signatures import Runtime
from tests.support.fleets import demo_plan

plan, _ = demo_plan(), installed_runtime()
spec = plan.manifest.model
weights, x = spec.flatten(plan.initial_weights), np.zeros((9, *spec.input_shape), "f4")
used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
for spare in range(0, 9000, 600):
    if os.fork() == 0:
        resource.setrlimit(resource.RLIMIT_DATA, ((used + spare) * 1024,) * 2)
        try:
            with explained("cannot predict"):
                Runtime(plan.model_graph, spec).infer(weights, x)
        except PocketfedError as fault:
            print(type(fault).__name__, flush=True)
        os._exit(0)
    os.wait()
"""


def test_a_lack_of_memory_is_not_put_down_to_the_task_in_hand():
    with (
        pytest.raises(ResourceError, match=r"^out of memory;"),
        explained("the data does not fit"),
        explained("data.csv", MemoryError),
    ):
        np.empty(2**60, np.uint8)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_names_the_file_and_leaves_nothing(tmp_path, monkeypatch, code):
    def full(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", full)
    with (
        pytest.raises(ResourceError, match=r"^out of disk space \(\S+/weights: "),
        explained("cannot train"),
        new_folder(tmp_path / "plan") as draft,
    ):
        write_atomically(draft / "weights", b"1")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_litert_short_of_memory_blames_neither_the_model_nor_the_data():
    root, environment = Path(__file__).parents[2], os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    faults = subprocess.check_output([sys.executable, "-c", SQUEEZED], cwd=root, env=environment, text=True)
    assert set(faults.split()) == {"ResourceError"}


def test_a_file_that_only_claims_to_be_huge_is_itself_at_fault(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**55,)})
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(PocketfedError, match=r"data\.npz: array 'x': its header claims"):
        read_npz(tmp_path / "data.npz")


@pytest.mark.parametrize("greedy", ["bytearray(2**60)", "keras.ops.ones([2**28, 2**28])"])
def test_a_model_too_large_to_build(tmp_path, capsys, greedy):
    unequal_experiment(tmp_path, model=greedy)
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "plan")]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("pocketfed: out of memory;")
