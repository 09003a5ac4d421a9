"""Real Mosquitto on loopback, for tests and benchmarks."""

import os
import shutil
import socket
import subprocess
import time

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")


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


class Mosquitto:
    def __init__(self, config, port):
        self.config, self.port, self.url = config, port, f"mqtt://127.0.0.1:{port}"

    @classmethod
    def open_to_all(cls, folder, *settings):
        port, config = free_port(), folder / "open.conf"
        lines = [f"listener {port} 127.0.0.1", "allow_anonymous true", "set_tcp_nodelay true", *settings]
        lines += ["user root"] * (os.getuid() == 0)  # In a user namespace, there is no one else to become.
        config.write_text("\n".join(lines) + "\n")
        return cls(config, port)

    def start(self):
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen([MOSQUITTO, "-c", self.config], stdout=quiet, stderr=quiet)
        wait_until(self._is_listening, what="Mosquitto to listen")
        return self

    def kill(self, *_):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, kill

    def _is_listening(self):
        assert self.process.poll() is None, f"Mosquitto refused {self.config}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
