"""What transfers cost on slow, shared and lossy links, with default settings on a simulated clock."""

import pytest

from pocketfed.broker.protocol.messages import Chunk, decode
from pocketfed.edge_client.device import Device
from tests.support.fleets import demo_plan, write_devices
from tests.support.links import overheads
from tests.support.network import Network


def one_round(network, folder, count):
    board = network.coordinator(demo_plan(training__rounds=1, fleet__min_devices=count))
    files = write_devices(folder, {f"d{at}": 5 for at in range(count)})
    return board, [network.device(name, path) for name, path in files.items()]


def assert_thrifty(network, board, devices):
    network.run(lambda: not network.machines, seconds=3000)
    (commit,) = board.commits
    assert (len(commit.latest().cohort), commit.latest().attempts) == (len(devices), 1)
    assert all(device.is_finished for device in devices)
    assert max(overheads(network.traffic)) < 1.05


@pytest.mark.parametrize("buffer_bytes", [1000, 10**6])
@pytest.mark.parametrize("rate", [20e3, 40e3, 160e3])
def test_a_slow_device_counts_and_nothing_travels_twice(tmp_path, rate, buffer_bytes):
    network = Network(tmp_path)
    network.buffer_bytes = buffer_bytes
    board, devices = one_round(network, tmp_path, 2)
    network.limit(devices[0], rate)
    assert_thrifty(network, board, devices)


@pytest.mark.parametrize("buffer_bytes", [50_000, 4 * 10**6])
def test_forty_devices_share_the_coordinators_link(tmp_path, buffer_bytes):
    network = Network(tmp_path)
    network.buffer_bytes = buffer_bytes
    board, devices = one_round(network, tmp_path, 40)
    network.limit(board, 8 * 512 * 1024)
    assert_thrifty(network, board, devices)


@pytest.mark.parametrize("sender", ["coordinator", "device"])
@pytest.mark.parametrize(("rate", "allowance"), [(1e9, 1.5), (40e3, 40)])
def test_a_lost_chunk_is_soon_sent_again(tmp_path, sender, rate, allowance):
    def seconds(losses):
        network = Network(tmp_path / str(len(losses)))
        board, (device,) = one_round(network, tmp_path, 1)
        network.limit(device, rate)

        def lose(machine, sent):
            is_sender = isinstance(machine, Device) == (sender == "device")
            if is_sender and isinstance(chunk := decode(sent.payload), Chunk) and chunk.index in losses:
                return losses.remove(chunk.index)
            return sent.payload

        network.tamper = lose
        network.run(lambda: board.commits, seconds=1000)
        assert not losses
        return network.now

    assert seconds([13]) - seconds([]) < allowance
