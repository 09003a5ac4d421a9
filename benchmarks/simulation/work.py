"""The work that every simulator is given, and the record of how it went. Peers need only NumPy to read it."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

PADDING = 0
MODELS = {"2nn": 0.05, "cnn": 0.02, "char-lstm": 1.0}  # Rates gentle enough for results to be compared.


@dataclass
class Case:
    """The same clients train in every round. `orders[round][client]` is the order of a client's examples."""

    name: str
    model: str
    batch_size: int
    weights: list[np.ndarray]  # As Keras's `get_weights()` gives them.
    clients: list[tuple[np.ndarray, np.ndarray]]
    orders: list[list[np.ndarray]]
    test: tuple[np.ndarray, np.ndarray]

    def shuffled(self, round_index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        orders = self.orders[round_index]
        return [(x[order], y[order]) for (x, y), order in zip(self.clients, orders, strict=True)]

    def write(self, folder: Path) -> None:
        x, y = (np.concatenate(column) for column in zip(*self.clients, strict=True))
        np.savez(
            folder / f"{self.name}.npz",
            *self.weights,
            x=x,
            y=y,
            ends=np.cumsum([len(labels) for _, labels in self.clients])[:-1],
            orders=[np.concatenate(orders) for orders in self.orders],
            test_x=self.test[0],
            test_y=self.test[1],
        )

    @classmethod
    def read(cls, folder: Path, name: str) -> "Case":
        arrays = dict(np.load(folder / f"{name}.npz"))
        model, batch_size, _ = parts(name)
        x, y = (np.split(arrays[key], arrays["ends"]) for key in "xy")
        return cls(
            name,
            model,
            batch_size,
            [values for key, values in arrays.items() if key.startswith("arr_")],
            list(zip(x, y, strict=True)),
            [np.split(orders, arrays["ends"]) for orders in arrays["orders"]],
            (arrays["test_x"], arrays["test_y"]),
        )


def parts(name: str) -> tuple[str, int, str]:
    model, batch_size, sizes = name.split("_")
    return model, int(batch_size), sizes


class Stopwatch:
    """The first round and the first evaluation warm up, and are not counted."""

    def __init__(self) -> None:
        self._round_ends: list[float] = []

    def round_done(self) -> None:
        self._round_ends.append(time.time())

    def finish(self, evaluate, path: Path | None, *, times_evaluation: bool) -> None:
        """`evaluate` gives the test loss of the trained model."""
        loss, seconds = evaluate(), []
        for _ in range(3 * times_evaluation):
            started = time.perf_counter()
            evaluate()
            seconds.append(time.perf_counter() - started)
        record = {
            "first_round_ended": self._round_ends[0],
            "round": float(np.median(np.diff(self._round_ends))),
            "evaluation": float(np.median(seconds)) if seconds else None,
            "loss": float(loss),
        }
        if path is not None:
            path.write_text(json.dumps(record))


def times_evaluation(name: str) -> bool:
    """Once for each model is enough: it depends on neither the batch size nor the clients."""
    return parts(name)[1:] == (10, "equal")
