"""Real Mosquitto and NATS on loopback, for tests and benchmarks."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

_PATH = f"{os.environ['PATH']}:/usr/sbin:{Path(__file__).parents[2] / '.venv' / 'programs' / 'usr' / 'sbin'}"
MOSQUITTO, NATS = shutil.which("mosquitto", path=_PATH), shutil.which("nats-server", path=_PATH)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(holds, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := holds()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


class Broker:
    def __init__(self, config, port):
        self.config, self.port, self.url = config, port, f"mqtt://127.0.0.1:{port}"

    def start(self):
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen([self.program, "-c", self.config], stdout=quiet, stderr=quiet)
        wait_until(self._is_listening, what=f"{self.program} to listen")
        return self

    def kill(self, *_):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, kill

    def _is_listening(self):
        assert self.process.poll() is None, f"{self.program} refused {self.config}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Mosquitto(Broker):
    program = MOSQUITTO

    @classmethod
    def open_to_all(cls, folder, *settings):
        port, config = free_port(), folder / "open.conf"
        lines = [f"listener {port} 127.0.0.1", "allow_anonymous true", "set_tcp_nodelay true", *settings]
        lines += ["user root"] * (os.getuid() == 0)  # In a user namespace, there is no one else to become.
        config.write_text("\n".join(lines) + "\n")
        return cls(config, port)


class Nats(Broker):
    program = NATS

    @classmethod
    def open_to_all(cls, folder):
        port, config = free_port(), folder / "nats.conf"
        config.write_text(
            f'server_name: test\nhost: 127.0.0.1\nport: -1\njetstream {{ store_dir: "{folder}" }}\n'
            f"mqtt {{ host: 127.0.0.1, port: {port} }}\n"
        )
        return cls(config, port)
