"""What the coordinator says of devices that it cannot hear."""

import pytest

from tests.broker.test_private_rounds import start
from tests.support.fleets import write_devices


@pytest.mark.parametrize("changes", [{}, {"privacy__epsilon": 8.0}], ids=str)
def test_a_device_that_has_the_final_model_reads_finished(tmp_path, changes):
    files = write_devices(tmp_path, dict.fromkeys("abcdef", 5))
    network, _, board, _ = start(tmp_path, files, **changes)
    network.run(lambda: board.is_finished)
    assert {device.state for device in board.status().values()} == {"finished"}
