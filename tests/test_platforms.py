"""What it takes to install and start on machines other than the one that runs the tests."""

import configparser
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

from pocketfed.cli.main import main

CHILD = """
import os, sys, time
from pocketfed.local import child

def job():
    print(os.path.samestat(os.fstat(0), os.stat(os.devnull)), flush=True)
    time.sleep(100)

child._run_broker = job
sys.exit(child.main())
"""


def test_the_privacy_extra_leaves_the_embedded_broker_working_on_python_3_13():
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[1] / "setup.cfg")
    lines = "".join(config["options.extras_require"][extra] for extra in ("server", "privacy")).split("\n")
    allowed = {each.name: each.specifier for each in map(Requirement, filter(None, lines))}
    assert "0.7.0" not in allowed["dp-accounting"] and "4.9.0" not in allowed["typing-extensions"]


def test_a_child_ends_with_its_parent_but_waits_on_no_standard_input():
    """Such a wait hangs NumPy's import on Windows."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", CHILD], stdin=pipe, stdout=pipe, text=True) as child:
        print('{"role": "broker"}', file=child.stdin, flush=True)
        assert child.stdout.readline() == "True\n"
        child.stdin.close()
        assert child.wait(60) == 0


def test_broker_init_prints_a_command_that_an_ordinary_user_can_run(
    needs_mosquitto, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")  # Debian's.
    assert main(["broker", "init", str(tmp_path / "broker"), "--host", "127.0.0.1"]) == 0
    assert shutil.which(shlex.split(capsys.readouterr().out.splitlines()[0].partition(":")[2])[0])
