"""What the coordinator says of devices that it cannot hear."""

import pytest

from pocketfed.broker.coordinator.status import snapshot
from tests.broker.test_private_rounds import start
from tests.support.fleets import write_devices
from tests.support.network import Network


@pytest.mark.parametrize("changes", [{}, {"privacy__epsilon": 8.0}], ids=str)
def test_a_device_that_has_the_final_model_reads_finished(tmp_path, changes):
    files = write_devices(tmp_path, dict.fromkeys("abcdef", 5))
    network, _, board, _ = start(tmp_path, files, **changes)
    network.run(lambda: board.is_finished)
    assert {device.state for device in board.status().values()} == {"finished"}


def test_a_finished_device_is_missed_once_its_run_gets_more_rounds(tmp_path):
    network, plan, board, _ = start(tmp_path, write_devices(tmp_path, dict.fromkeys("abcdef", 5)))
    network.run(lambda: board.is_finished)
    for rounds, state in (1, "finished"), (2, "offline"):
        longer, done = plan.amended(rounds=rounds), board.commits[-1]
        again = Network(tmp_path).coordinator(longer, done)
        fleet = snapshot(
            again, again.backend, done, fleet="f", manifest=longer.manifest, earlier=board.status()
        )
        assert {(device.state, device.updates) for device in fleet.devices} == {(state, 1)}
