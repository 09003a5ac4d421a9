"""Loads an experiment's data and divides it among the clients of a simulation."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.experiment import Experiment
from pocketfed.core.files import fingerprint, new_folder, to_json
from pocketfed.core.names import checked_name, escaped
from pocketfed.core.randomness import permutation
from pocketfed.inputs import partitions
from pocketfed.inputs.datasets.cifar import load_cifar10
from pocketfed.inputs.datasets.mnist import load_fashion_mnist, load_mnist, load_mnist_sample
from pocketfed.inputs.datasets.shakespeare import load_shakespeare
from pocketfed.inputs.encoding import encode, encode_for_training, features
from pocketfed.inputs.formats.base import Partition, Source, joined
from pocketfed.inputs.formats.labels import fit_labels, targets
from pocketfed.inputs.formats.time_blocks import Role
from pocketfed.inputs.formats.windows import stored_arrays
from pocketfed.inputs.reading import FORMATS, load_own_data
from pocketfed.inputs.signal_clients import cut_clients, deal_stretches
from pocketfed.inputs.time_order import with_blocks
from pocketfed.inputs.validation import row_keys, row_roles
from pocketfed.inputs.warm_start import with_encoding_of
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema

log = logging.getLogger(__name__)

DEFAULT_CLIENTS = 100
DEFAULT_HOLDOUT = 0.2
_SAMPLE_ROWS = 256
_MOST_MIXED_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class Federation:
    """Holds every client's stored examples, and encodes them when asked. Threads may share it."""

    schema: Schema
    source: Source
    rows: Partition  # All that each client holds, in the order of its file.
    roles: Array  # The `Role` of each row of the source.

    @cached_property
    def is_validation(self) -> Array:
        marks: Array = self.roles == Role.VALIDATION
        return marks

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        """How many examples each client trains on."""
        return {name: len(self._training_rows(name)) for name in self.rows}

    def sample(self) -> Examples:
        """Returns a few encoded training examples, with the whole range of the labels."""
        rows = np.concatenate([self._training_rows(name) for name in self.rows])
        labels = self.source.examples.y[rows].reshape(len(rows), -1)
        firsts = np.unique(labels, return_index=True)[1] // labels.shape[1]
        spread = firsts[np.linspace(0, len(firsts) - 1, min(len(firsts), _MOST_MIXED_CLASSES)).astype(int)]
        stored = self.source.examples.take(rows[np.union1d(spread, np.arange(len(rows))[:_SAMPLE_ROWS])])
        with explained("a sample of the data"):
            x = np.asarray(features(stored.x, self.schema))
            return Examples(x, x if self.schema.is_anomaly else targets(stored.y, self.schema))

    def client(self, name: str, spec: ModelSpec) -> Examples:
        """Returns a client's training examples. Images are augmented later, by `for_epoch`."""
        with explained(f"client {name!r}"):
            return encode_for_training(
                self.source.examples.take(self._training_rows(name)), self.schema, spec
            )

    def validation(self, name: str, spec: ModelSpec) -> Examples | None:
        rows = self.rows[name][self.is_validation[self.rows[name]]]
        with explained(f"client {name!r}"):
            return encode(self.source.examples.take(rows), self.schema, spec) if len(rows) else None

    def test(self, spec: ModelSpec) -> Examples | None:
        with explained("the test data"):
            return None if self.source.test is None else encode(self.source.test, self.schema, spec)

    def label_mix(self) -> dict[str, list[int]] | None:
        """Counts each client's training examples by class. Returns None if there are no classes."""
        y = self.source.examples.y
        if self.schema.label_scalings or self.schema.is_anomaly or y.size != len(y) or not _are_classes(y):
            return None
        labels = y.ravel().astype(np.int64)
        classes = max(len(self.schema.label_names), int(labels.max()) + 1)
        return {
            name: np.bincount(labels[self._training_rows(name)], minlength=classes).tolist()
            for name in self.rows
        }

    def fingerprint(self) -> str:
        """Hashes the examples, who holds which, and the schema."""
        arrays = [
            np.frombuffer(to_json(self.schema), np.uint8),
            np.array(list(self.rows)),
            self.is_validation,
        ]
        arrays += [
            np.array([len(rows) for rows in self.rows.values()]),
            np.concatenate(list(self.rows.values())),
        ]
        for examples in self.source.examples, self.source.test:
            arrays += [] if examples is None else [*stored_arrays(examples.x), examples.y]
        return fingerprint(arrays)

    def _training_rows(self, name: str) -> Array:
        rows: Array = self.rows[name][self.roles[self.rows[name]] == Role.TRAINING]
        return rows


@dataclass(frozen=True)
class Split:
    clients: dict[str, Path]
    test: Path | None


def load_federation(experiment: Experiment, earlier: Manifest | None = None) -> Federation:
    """With `earlier`, the plan of the run in `model.start_from`, the data is encoded as it was there."""
    settings, data = experiment.settings, experiment.settings.data
    if data.path is not None:
        test_path = None if data.test_path is None else experiment.locate(data.test_path)
        source = load_own_data(experiment.locate(data.path), test_path, data, settings.model.task, earlier)
    else:
        source = _load_dataset(experiment)
        source = source if earlier is None else with_encoding_of(earlier, source)
    if source.schema.label_scalings and settings.training.target_accuracy is not None:
        raise PocketfedError("training.target_accuracy has no effect when the label is a quantity; remove it")
    return divide(source, settings.data, seed=settings.training.seed)


def divide(source: Source, data: DataSettings, *, seed: int) -> Federation:
    if source.test is not None and data.max_test_examples is not None:
        kept = np.sort(permutation(len(source.test), "test")[: data.max_test_examples])
        source = dataclasses.replace(source, test=source.test.take(kept))
    usual_holdout = DEFAULT_HOLDOUT if source.test is None else 0.0
    holdout = usual_holdout if data.holdout is None else data.holdout
    source = with_blocks(source, data, holdout)
    rows = _partition(source, data, seed)
    if source.schema.is_time_ordered:
        rows = {name: np.sort(share) for name, share in rows.items()}
    if data.max_clients is not None:
        chosen = set(permutation(len(rows), "clients", seed)[: data.max_clients].tolist())
        rows = {name: share for at, (name, share) in enumerate(rows.items()) if at in chosen}
    return _federation(source, rows, holdout)


def federation_from(clients: Mapping[str, Examples], test: Examples | None) -> Federation:
    """Makes a federation of examples that are already encoded. It has no validation rows."""
    filled = {
        checked_name(name, "client id"): examples for name, examples in clients.items() if len(examples)
    }
    source = Source(Schema(), joined(list(filled.values()), "the clients' data"), test)
    ends = np.cumsum([len(examples) for examples in filled.values()])
    return _federation(source, dict(zip(filled, np.split(np.arange(ends[-1]), ends[:-1]), strict=True)), 0.0)


def write_split(federation: Federation, folder: Path) -> Split:
    """Writes the file that each client's device would hold, and the server's test file."""
    schema, source = federation.schema, federation.source
    data_format = FORMATS[schema.kind]
    suffix = data_format.split_suffix
    # A name that starts with a dot would make a hidden file.
    stems = {name: escaped(name).replace(".", "%2E", name.startswith(".")) for name in federation.rows}
    # No window spans two files, so a client with several logs gets a folder.
    suffixes = {name: "" if len(source.logs.get(name, ())) > 1 else suffix for name in stems}
    clients = {name: Path("clients", stem + suffixes[name]) for name, stem in stems.items()}

    def write(path: Path, stored: Examples) -> None:
        with path.open("xb") as file:  # Some file systems take two names for one if only their case differs.
            file.write(data_format.to_file(stored, schema, source))

    with new_folder(folder) as draft:
        (draft / "clients").mkdir()
        for name, path in clients.items():
            logs = source.logs.get(name) or [source.examples.take(federation.rows[name])]
            if suffixes[name]:
                write(draft / path, logs[0])
                continue
            (draft / path).mkdir()
            for number, stored in enumerate(logs):
                write(draft / path / f"{number:0{len(str(len(logs)))}}{suffix}", stored)
        if has_test := source.test is not None and schema.window is None:  # Windows do not make a log again.
            write(draft / f"test{suffix}", source.test)
    test = folder / f"test{suffix}" if has_test else None
    return Split({name: folder / path for name, path in clients.items()}, test)


def _load_dataset(experiment: Experiment) -> Source:
    data = experiment.settings.data
    folder = None if data.dir is None else experiment.locate(data.dir)
    match data.name:
        case "mnist":
            return load_mnist(folder)
        case "fashion-mnist":
            return load_fashion_mnist(folder)
        case "cifar10":
            return load_cifar10(folder, augment=data.augment is not False)
        case "shakespeare":
            return load_shakespeare(folder)
        case "mnist-sample":
            return load_mnist_sample()
    raise PocketfedError("the experiment needs a [data] table with either name or path")


def _partition(source: Source, data: DataSettings, seed: int) -> Partition:
    owners, labels = source.owners, source.examples.y
    if source.schema.window is not None and owners is None:
        return deal_stretches(source, data, seed)
    kind = data.partition or ("iid" if owners is None else "natural")
    if kind == "natural":
        if owners is None:
            raise PocketfedError(
                'partition "natural" needs to know who holds each row: see data.client and data.per_client'
            )
        if data.clients not in (None, len(owners)):
            raise PocketfedError(
                f"data.clients is {data.clients:,}, but the data names {len(owners):,} clients; "
                "leave it out, or use data.max_clients to keep only some"
            )
        data.refuse(("imbalance",), 'has no use with the partition "natural"')
        return owners
    clients = data.clients or (DEFAULT_CLIENTS if owners is None else len(owners))
    least = data.shards_per_client if kind == "shards" else 1
    sizes = partitions.client_sizes(
        len(labels), clients=clients, imbalance=data.imbalance, least=least, seed=seed
    )
    if kind == "iid":
        return partitions.iid(sizes, seed=seed)
    if kind == "shards":
        return partitions.shards(labels, sizes, each=least, seed=seed)
    if source.schema.label_scalings or not _are_classes(labels):
        raise PocketfedError(
            'partition "dirichlet" needs labels that are classes; "shards" can sort quantities'
        )
    return partitions.dirichlet(labels, sizes, alpha=data.alpha, seed=seed)


def _federation(source: Source, rows: Partition, holdout: float) -> Federation:
    schema = dataclasses.replace(source.schema, holdout=holdout)
    if schema.window is not None:
        source, rows, roles = cut_clients(dataclasses.replace(source, schema=schema), rows)
        schema = source.schema
    else:
        keys, roles = row_keys(source.examples.x, schema), np.zeros(len(source.examples), np.uint8)
        for share in rows.values():
            roles[share] = row_roles(keys[share], schema)
    able = {name: share for name, share in rows.items() if (roles[share] == Role.TRAINING).any()}
    if not able:
        raise PocketfedError("there are so few examples that all are held back; lower data.holdout")
    if len(able) < len(rows):
        log.warning(
            "clients left out because all their few examples are held back: %d", len(rows) - len(able)
        )
    if source.is_fitted:
        return Federation(schema, source, able, roles)
    everyone = np.sort(np.concatenate(list(able.values())))
    training = everyone[roles[everyone] == Role.TRAINING]
    schema = FORMATS[schema.kind].fit(schema, source, training)
    return Federation(fit_labels(schema, source.examples.y[training]), source, able, roles)


def _are_classes(y: Array) -> bool:
    return bool(0 <= y.min() <= y.max() < _MOST_MIXED_CLASSES and (y.dtype.kind != "f" or not (y % 1).any()))
