"""Everything that can go wrong, at random, for 200 rounds on real Mosquitto."""

import random
from collections import Counter, defaultdict

import numpy as np

import pocketfed
from pocketfed.broker.protocol.messages import Orders
from pocketfed.federated.compression.levels import PublishedModel
from tests.support.brokers import wait_until
from tests.support.fleets import finishes, recompute, rounds_in, write_demo_plan, write_devices
from tests.support.proxy import Proxy

ROUNDS, SEED = 200, 4


def test_no_round_is_lost_or_repeated_and_each_equals_its_recomputation(mosquitto, commands, tmp_path):
    files = write_devices(tmp_path, {f"d{at}": 10 + 7 * at for at in range(5)})
    settings = {"training__fraction": 0.4, "fleet__over_selection": 0.5, "fleet__heartbeat": 0.3}
    plan = write_demo_plan(tmp_path, training__rounds=ROUNDS, fleet__min_devices=5, **settings)
    run, luck, killed = tmp_path / "run", random.Random(SEED), Counter()
    faults = {"drop": 0.004, "duplicate": 0.01, "delay": 0.004}
    with Proxy(mosquitto.port, seed=SEED, keep=lambda seen: len(seen.payload) < 1000, **faults) as network:

        def start(name):
            if name == "coordinator":
                return commands.start("serve", plan, "--broker", network.url, "--out", run)
            return commands.device(name, files[name], "--broker", network.url)

        def has_joined(name):
            assert processes[name].poll() is None, processes[name].log()
            return ("\nround " if name == "coordinator" else "joined") in processes[name].log()

        processes = {name: start(name) for name in ("coordinator", *files)}
        for after in sorted(luck.sample(range(3, ROUNDS - 30), 24)):
            wait_until(lambda n=after: processes["coordinator"].poll() is not None or rounds_in(run) >= n)
            assert processes["coordinator"].poll() is None, processes["coordinator"].log()
            victim = luck.choice(
                ["broker", "coordinator", luck.choice(list(files)), luck.choice(list(files))]
            )
            killed[victim if victim not in files else "device"] += 1
            if victim == "broker":
                # A command that finds no broker at its start says so and ends, which is not under test here.
                wait_until(lambda: all(map(has_joined, processes)))
                mosquitto.kill()
                mosquitto.start()
            else:
                processes[victim].kill()
                processes[victim].wait()
                processes[victim] = start(victim)
        finishes(processes["coordinator"])

    assert min(killed[kind] for kind in ("broker", "coordinator", "device")) >= 3
    assert network.faults > 200
    run = pocketfed.Run(run)
    assert [metrics.round for metrics in run.metrics()] == list(range(1, ROUNDS + 1))
    handed_out = defaultdict(set)  # The model of round N is what round N + 1 trains from.
    for seen in network.seen:
        if isinstance(seen.message, Orders) and (task := seen.message.task):
            handed_out[task.round - (task.kind == "train")].add(task.model)
    for number, weights in enumerate(recompute(run.plan(), files, [m.cohort for m in run.metrics()]), 1):
        assert handed_out[number] == {PublishedModel.of(weights).id}, f"round {number}"
    np.testing.assert_array_equal(run.checkpoint().weights, weights)
