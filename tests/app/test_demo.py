import dataclasses
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pocketfed
from pocketfed.cli.main import main
from pocketfed.commands.demo import QUICKSTART
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.runtime.litert import ServerStep
from pocketfed.runtime.plan import read_plan
from tests.support.brokers import wait_until
from tests.support.fleets import finishes, recompute, relative_error, rounds_in, write_devices

STALE = "run `make demo-plan`"


def test_the_shipped_plan_behaves_as_a_fresh_export(tmp_path):
    pocketfed.export(QUICKSTART, tmp_path / "plan")
    shipped, fresh = read_plan(QUICKSTART / "plan"), read_plan(tmp_path / "plan")
    for part in "settings", "model", "schema", "optimizer":
        assert getattr(shipped.manifest, part) == getattr(fresh.manifest, part), STALE
    assert shipped.manifest.origin.data == fresh.manifest.origin.data, STALE
    assert dataclasses.astuple(shipped.manifest.scale) == pytest.approx(
        dataclasses.astuple(fresh.manifest.scale), 0.05
    )
    files, start = write_devices(tmp_path, {"a": 23}), Checkpoint.initial(fresh)
    changes = [next(recompute(plan, files, ["a"])) - start.weights for plan in (shipped, fresh)]
    assert relative_error(*changes) < 1e-4, STALE
    stepped = [
        ServerStep(plan.server_graph).apply(start.weights, start.optimizer, changes[0])[0]
        for plan in (shipped, fresh)
    ]
    np.testing.assert_array_equal(*stepped)


def test_it_needs_no_tensorflow_and_ignores_the_users_own_modules(tmp_path):
    for module in "models", "broker", "app":
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the user\\'s module was imported')")
    script = (
        "import sys; sys.modules['tensorflow'] = sys.modules['tensorflow_federated'] = None\n"
        "from pocketfed.cli.main import main\n"
        "assert main(['demo']) == 0\n"
        f"sys.exit(main(['simulate', {str(QUICKSTART)!r}, '--out', 'run']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert float(re.search(r"ended at ([\d.]+)%", done.stdout)[1]) > 90
    assert len(re.findall(r"^ +\d+ +[\d.]+% +[\d.]+MB +[\d.]+MB$", done.stdout, re.M)) == 12
    assert done.returncode == 1
    assert re.search(
        r"pocketfed: this needs the workstation install; .*run: python scripts/install\.py\n$", done.stderr
    )


def test_with_tff_it_shows_the_simulation_beside_the_fleet(capsys):
    assert main(["demo"]) == 0
    fleet, simulated = map(
        float, re.findall(r"([\d.]+)%", re.search(r"^ +12 .*", capsys.readouterr().out, re.M)[0])
    )
    assert fleet > 90
    assert simulated == pytest.approx(fleet, abs=1)


def is_alive(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopping_it_leaves_no_process_behind(commands, tmp_path, how):
    demo = commands.start(
        "demo", "--out", tmp_path / "demo", start_new_session=True, env=os.environ | {"TMPDIR": tmp_path}
    )
    wait_until(lambda: rounds_in(tmp_path / "demo" / "fleet"))
    children = Path(f"/proc/{demo.pid}/task/{demo.pid}/children").read_text().split()
    assert len(children) >= 2
    os.killpg(demo.pid, how)
    wait_until(lambda: not any(map(is_alive, children)), seconds=20)
    if how == signal.SIGINT:
        assert finishes(demo, 130).endswith("pocketfed: stopped\n")
        assert list(tmp_path.glob("pocketfed-*")) == []
