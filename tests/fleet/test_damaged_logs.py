"""A real device whose logs are damaged, over Mosquitto."""

from pathlib import Path

import pocketfed
from tests.support.fleets import finishes, run_command

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def test_a_device_joins_with_torn_logs_and_trains_on_exactly_the_sound_rows(mosquitto, commands, tmp_path):
    header, *rows = (STORED / "data.csv").read_bytes().splitlines(keepends=True)
    logs = tmp_path / "logs"
    logs.mkdir()
    torn = [rows[0][:-2] + b"\n", rows[1][:-4] + rows[2], b'"' + rows[3], b"\xff" + rows[4]]
    (logs / "a.csv").write_bytes(b"".join([header, *rows[:30], *torn, *rows[30:], rows[5][:5]]))
    (logs / "cut.csv").write_bytes(header[:5])
    (logs / "nuls.csv").write_bytes(b"\0" * 4096)

    def train(data, out):
        access = "--broker", mosquitto.url, "--fleet", out.name
        device = commands.device("pi", data, *access)
        serve = commands.start(
            "serve", STORED / "plan", "--out", out, "--min-devices", 1, "--no-page", *access
        )
        log = finishes(device)
        assert ".csv" not in finishes(serve)
        return log, pocketfed.Run(out).checkpoint().weights.tolist()

    log, weights = train(logs, tmp_path / "torn")
    assert weights == train(STORED / "data.csv", tmp_path / "clean")[1]
    for place in *(f"a.csv: row {number}" for number in range(32, 36)), "cut.csv", "nuls.csv":
        assert log.count(place) == 1
    assert "leaves out 5 damaged rows and 2 damaged files" in run_command("status", tmp_path / "torn").stdout
    assert "damaged" not in run_command("status", tmp_path / "clean").stdout
