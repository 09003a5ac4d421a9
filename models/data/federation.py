"""An experiment's data, divided among its clients."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pocketfed.models.data import partitions
from pocketfed.models.data.arrays import read_arrays
from pocketfed.models.data.examples import Array, Examples
from pocketfed.models.data.mnist import load_mnist, load_mnist_sample
from pocketfed.models.errors import PocketfedError
from pocketfed.models.experiment.file import Experiment
from pocketfed.models.experiment.settings import Settings
from pocketfed.models.files import fingerprint, new_folder, to_npz
from pocketfed.models.names import escaped

DEFAULT_CLIENTS = 100


@dataclass(frozen=True, eq=False)
class Federation:
    """Examples as stored. With `pixels`, they are bytes that the model sees divided by 255."""

    train: Examples
    test: Examples | None
    partition: partitions.Partition
    pixels: bool

    def client(self, name: str) -> Examples:
        return self.train.take(self.partition[name])

    def fingerprint(self) -> str:
        sizes = np.array([len(rows) for rows in self.partition.values()], np.int64)
        rows = np.concatenate(list(self.partition.values())).astype(np.int64)
        return fingerprint([self.train.x, self.train.y, np.array(list(self.partition)), sizes, rows])


def load_federation(experiment: Experiment) -> Federation:
    data = experiment.settings.data
    owners, test = None, None
    if data.path is not None:
        train, owners = read_arrays(experiment.locate(data.path))
        if data.test_path is not None:
            test, _ = read_arrays(experiment.locate(data.test_path))
    elif data.name == "mnist-sample":
        train, test = load_mnist_sample()
    else:
        train, test = load_mnist(None if data.dir is None else experiment.locate(data.dir))
    return Federation(train, test, _partition(experiment.settings, train, owners), data.name is not None)


def _partition(settings: Settings, train: Examples, owners: Array | None) -> partitions.Partition:
    data, seed = settings.data, settings.training.seed
    clients = data.clients or DEFAULT_CLIENTS
    kind = data.partition or ("iid" if owners is None else "natural")
    if kind == "iid":
        return partitions.iid(len(train), clients=clients, seed=seed)
    if kind == "shards":
        return partitions.shards(train.y, clients=clients, seed=seed)
    if owners is None:
        raise PocketfedError('partition "natural" needs data that says which client holds each row')
    found = partitions.natural(owners)
    if data.clients not in (None, len(found)):
        raise PocketfedError(f"data.clients is {data.clients:,}, but the data names {len(found):,} clients")
    return found


def client_file(folder: Path, name: str) -> Path:
    return folder / "clients" / f"{escaped(name)}.npz"


def write_split(federation: Federation, folder: Path) -> None:
    """One file for each client, and one for the test set."""
    with new_folder(folder) as draft:
        (draft / "clients").mkdir()
        for name in federation.partition:
            _write(client_file(draft, name), federation.client(name))
        if federation.test is not None:
            _write(draft / "test.npz", federation.test)


def _write(path: Path, examples: Examples) -> None:
    path.write_bytes(to_npz(named={"x": examples.x, "y": examples.y}))
