"""The workstation's installer, with stand-ins for the package clients."""

import importlib.util
from pathlib import Path

import pytest


@pytest.fixture
def script(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("install", Path(__file__).parents[2] / "scripts/install.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.VENV, module.steps = tmp_path, []
    module.run = lambda *command: module.steps.append(" ".join(command))
    monkeypatch.setattr(module.venv, "create", lambda *_, **__: module.steps.append("new venv"))
    monkeypatch.setattr("sys.argv", ["install.py"])
    return module


@pytest.mark.parametrize(("version", "is_replaced"), [("2.14.1", True), ("2.22.1", False)])
def test_only_a_venv_of_the_old_stack_is_replaced(script, tmp_path, version, is_replaced):
    (tmp_path / f"lib/python3.11/site-packages/tensorflow-{version}.dist-info").mkdir(parents=True)
    script.main()
    assert ("new venv" in script.steps) == is_replaced
    assert all(flag in script.steps[-1] for flag in ("--require-hashes", "--no-deps", "--compile-bytecode"))


def test_a_machine_without_tensorflow_is_told_so_or_gets_the_server(script, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "armv7l")
    with pytest.raises(SystemExit, match=r"this is \w+ armv7l.*\[server\]"):
        script.main()
    assert script.steps == []
    monkeypatch.setattr("sys.argv", ["install.py", "--or-server"])
    script.main()
    assert script.steps[-1].endswith(".[server]")
