"""Training, evaluating and predicting through the signatures of model.tflite, with NumPy and LiteRT alone."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pocketfed.core.arrays import Array, Examples, Vector
from pocketfed.core.computed_rows import Rows
from pocketfed.core.errors import PocketfedError
from pocketfed.core.randomness import Epoch
from pocketfed.core.settings import BatchSize
from pocketfed.runtime.features import FeatureCache, signature_inputs
from pocketfed.runtime.litert import Interpreter, load_interpreter, reporting_faults
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.pixels import are_pixels

_FAILED = "the model failed on this data"  # Such as a column of ids beyond an embedding's table.


class Steps(NamedTuple):
    """Consecutive steps, one along the first axis of each field. A step is a batch, or a part of one."""

    rows: Array  # The example in each row. Spare rows repeat a real one, so that they compute nothing odd.
    mask: Array  # 1 in rows that count, 0 in spare ones.
    labels: Array  # How many the step's whole batch has.
    seed: Array  # The epoch's seed, the batch's number, and the step's first row within the batch.
    batch_examples: Array
    ends_batch: Array


def calls(
    epochs: Iterable[Epoch], labels: Array, *, batch_size: BatchSize, steps: int, rows: int
) -> Iterator[Steps]:
    """Lays a client's epochs out as calls of the `train` signature, which takes exactly `steps` steps.

    Calls run on across epochs, and the last is filled with idle steps.
    """
    waiting: Steps | None = None
    for epoch in epochs:
        if len(epoch.order) == 0:
            continue
        ready = _epoch_steps(epoch, labels, batch_size, rows)
        if waiting is not None:
            ready = Steps(*map(np.concatenate, zip(waiting, ready, strict=True)))
        whole = len(ready.rows) // steps * steps
        for start in range(0, whole, steps):
            yield Steps(*(field[start : start + steps] for field in ready))
        waiting = Steps(*(field[whole:] for field in ready))
    if waiting is not None and (busy := len(waiting.rows)):
        last = Steps(*(field.take(np.arange(steps), axis=0, mode="clip") for field in waiting))
        last.mask[busy:] = 0
        yield last


def _epoch_steps(epoch: Epoch, labels: Array, batch_size: BatchSize, rows: int) -> Steps:
    examples = len(epoch.order)
    size = examples if batch_size == "full" else min(batch_size, examples)
    batch_starts = np.arange(0, examples, size)
    starts = (batch_starts[:, None] + np.arange(0, size, rows)).ravel()
    starts = starts[starts < examples]
    batch = starts // size
    batch_ends = np.minimum((batch + 1) * size, examples)
    positions = starts[:, None] + np.arange(rows)
    counts = np.add.reduceat(labels[epoch.order], batch_starts)
    return Steps(
        rows=epoch.order[np.minimum(positions, batch_ends[:, None] - 1)],
        mask=(positions < batch_ends[:, None]).astype(np.float32),
        labels=counts[batch].astype(np.float32),
        seed=np.stack([np.full_like(batch, epoch.seed), batch, starts % size], axis=1).astype(np.int32),
        batch_examples=batch_ends - batch * size,
        ends_batch=starts + rows >= batch_ends,
    )


@dataclass(frozen=True, eq=False)
class Trained:
    weights: Vector
    loss: float
    optimizer_state: Sequence[Array] = ()


class Runtime:
    """A compiled model. Calls do not affect each other, so clients can share it, one thread at a time."""

    def __init__(
        self, content: bytes, spec: ModelSpec, *, threads: int = 1, cache: FeatureCache | None = None
    ) -> None:
        self.spec = spec
        self._cache = FeatureCache() if cache is None else cache
        self._content = content
        self._threads = threads

    def train(
        self,
        weights: Vector,
        examples: Examples,
        epochs: Iterable[Epoch],
        *,
        learning_rate: float,
        proximal: float = 0.0,
        anchor: Vector | None = None,
        optimizer_state: Sequence[Array] = (),
        on_progress: Callable[[int], None] | None = None,
    ) -> Trained:
        """Train from `weights`. FedProx pulls towards `anchor`, which by default is `weights` too.

        The optimizer starts afresh, or goes on from the `optimizer_state` of an earlier result.
        `on_progress` hears how many examples are done, and may raise to stop.
        """
        x, y = self._inputs(examples.x), self._labels(examples)
        train = self._train
        if proximal and not train.takes("proximal"):
            raise PocketfedError(
                "this plan was exported without FedProx: set training.proximal and export again"
            )
        train.feed(**self._named("weight", weights), learning_rate=learning_rate)
        if train.takes("proximal"):
            train.feed(**self._named("anchor", weights if anchor is None else anchor), proximal=proximal)
        train.set_state(optimizer_state)
        labels = self.spec.labels_per_example(y)
        seen, loss_sum = 0, 0.0
        held: list[Array] = []
        for steps in calls(
            epochs, labels, batch_size=self.spec.batch_size, steps=train.steps, rows=train.rows
        ):
            loss_sum += train.run(x, y, steps)
            held = train.apply(held, ends_batch=steps.ends_batch[-1])
            seen += int(np.count_nonzero(steps.mask))
            if on_progress is not None:
                on_progress(seen)
        if seen == 0:
            raise PocketfedError("there are no examples to train on")
        return Trained(train.weights(), loss_sum / seen, train.state())

    @property
    def steps_per_call(self) -> int:
        return int(self._train.steps)

    def evaluate(self, weights: Vector, examples: Examples) -> dict[str, Array]:
        """Each example's summed `loss`, and its number of `correct` labels."""
        return self._run_in_blocks("evaluate", weights, x=self._inputs(examples.x), y=self._labels(examples))

    def infer(self, weights: Vector, x: Array) -> Array:
        """Probabilities, or values for regression."""
        return self._run_in_blocks("infer", weights, x=self._inputs(x))["predictions"]

    def infer_all(self, weights: Vector, x: Array) -> list[Array]:
        """As `infer`, for the main output and then for each of the spec's `extra_outputs`."""
        found = self._run_in_blocks("infer", weights, x=self._inputs(x))
        return [found["predictions"], *(found[f"predictions_{at}"] for at in range(1, len(found)))]

    @functools.cached_property
    def _interpreter(self) -> Interpreter:
        return load_interpreter(self._content, threads=self._threads)

    @functools.cached_property
    def _train(self) -> "_TrainSignature":
        return _TrainSignature(self._interpreter, self.spec)

    def _run_in_blocks(self, signature: str, weights: Vector, **columns: Rows) -> dict[str, Array]:
        # The runners take no tensor without axes, so a single number has shape (1,).
        tensors = {name: np.atleast_1d(tensor) for name, tensor in self._named("weight", weights).items()}
        # A runner that is kept would count as a view of the interpreter's memory, and block `train`.
        runner = self._interpreter.get_signature_runner(signature)
        try:
            rows, total = runner.get_input_details()["x"]["shape"][0], len(columns["x"])
            results = {
                name: np.empty((total, *details["shape"][1:]), np.float32)
                for name, details in runner.get_output_details().items()
            }
            for start in range(0, total, rows):
                used = min(rows, total - start)
                block = slice(start, start + rows) if used == rows else start + np.arange(rows) % used
                with reporting_faults(_FAILED):
                    rows_in = {name: np.asarray(data[block]) for name, data in columns.items()}
                    outputs = runner(**tensors, **rows_in)
                for name, values in outputs.items():
                    results[name][start : start + used] = values[:used]
        finally:
            del runner
        return results

    def _named(self, prefix: str, vector: Vector) -> dict[str, Array]:
        tensors = self.spec.unpack(np.asarray(vector, np.float32))
        return {f"{prefix}_{index}": tensor for index, tensor in tensors.items()}

    def _inputs(self, x: Array) -> Rows:
        dtype = "uint8" if are_pixels(x) and self.spec.input_dtype == "float32" else self.spec.input_dtype
        x = _checked("inputs", x, self.spec.input_shape, dtype, self.spec.vocabulary)
        return signature_inputs(x, self._interpreter, self._cache)

    def _labels(self, examples: Examples) -> Array:
        if len(examples.x) != len(examples.y):
            raise PocketfedError(f"there are {len(examples.x):,} inputs but {len(examples.y):,} labels")
        return _checked("labels", examples.y, self.spec.label_shape, self.spec.label_dtype, self.spec.classes)


class _TrainSignature:
    """`train` is the file's first subgraph, so its tensors can be read and written where they lie."""

    def __init__(self, interpreter: Interpreter, spec: ModelSpec) -> None:
        self._interpreter = interpreter
        details = interpreter.get_input_details() + interpreter.get_output_details()
        self._views = {tensor["name"]: interpreter.tensor(tensor["index"]) for tensor in details}
        self._weights = [self._views[f"weight_{index}"] for index in spec.layout()]
        self._updates = [self._views[f"update_{index}"] for index in spec.layout()]
        names = [name for name in self._views if name.startswith("state_")]
        self._state = [(self._views[name], self._views[f"next_{name}"]) for name in names]
        self.steps, self.rows = self._views["mask"]().shape

    def takes(self, name: str) -> bool:
        return name in self._views

    def feed(self, **inputs: Array | float) -> None:
        for name, values in inputs.items():
            self._views[name]()[...] = values

    def set_state(self, values: Sequence[Array]) -> None:
        for at, (view, _) in enumerate(self._state):
            view()[...] = values[at] if values else 0

    def state(self) -> list[Array]:
        return [view().copy() for view, _ in self._state]

    def run(self, x: Rows, y: Array, steps: Steps) -> float:
        """Compute the update for `steps`, and return their loss summed over examples."""
        if isinstance(x, np.ndarray):
            x.take(steps.rows, axis=0, out=self._views["x"](), mode="clip")
        else:
            self.feed(x=x[steps.rows])
        self.feed(y=y[steps.rows], mask=steps.mask, count=steps.labels, seed=steps.seed)
        if self.takes("ends_batch"):
            self.feed(ends_batch=steps.ends_batch * steps.mask[:, 0])
        with reporting_faults(_FAILED):
            self._interpreter.invoke()
        for view, following in self._state:
            view()[...] = following()
        return float(sum(map(operator.mul, self._views["loss"]().tolist(), steps.batch_examples.tolist())))

    def apply(self, held: list[Array], *, ends_batch: bool) -> list[Array]:
        """Add the update to those `held` from the batch's earlier parts, and at its end to the weights."""
        updates = [view() for view in self._updates]
        with np.errstate(over="ignore", invalid="ignore"):  # Callers look for divergence in the result.
            if held:
                updates = [np.add(a, b, out=a) for a, b in zip(held, updates, strict=True)]
            if not ends_batch:
                return held or [update.copy() for update in updates]
            for view, update in zip(self._weights, updates, strict=True):
                weight = view()
                weight += update
        return []

    def weights(self) -> Vector:
        return np.concatenate([view().ravel() for view in self._weights])


def _checked(what: str, values: Array, shape: tuple[int, ...], dtype: str, limit: int | None) -> Array:
    if values.shape[1:] != shape:
        raise PocketfedError(f"the model takes {what} of shape {shape}, not {values.shape[1:]}")
    if limit is not None and values.size and not 0 <= values.min() <= values.max() < limit:
        raise PocketfedError(f"the model takes {what} from 0 to {limit - 1}, and some lie outside that range")
    # Windows of a log stand in for an array, and are gathered a batch at a time.
    return np.ascontiguousarray(values, dtype) if isinstance(values, np.ndarray) else values
