import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs import partitions
from pocketfed.inputs.formats.base import natural

LABELS = np.arange(20_000) % 10


def mixes(partition):
    return np.array([np.bincount(LABELS[rows], minlength=10) / len(rows) for rows in partition.values()])


@given(
    labels=st.lists(st.integers(0, 4), min_size=20, max_size=80).map(np.array),
    clients=st.integers(1, 10),
    imbalance=st.floats(0, 5),
    alpha=st.floats(0.001, 1000),
    seed=st.integers(0, 2**53 - 1),
)
def test_every_row_goes_to_one_client_of_the_size_drawn(labels, clients, imbalance, alpha, seed):
    sizes = partitions.client_sizes(len(labels), clients=clients, imbalance=imbalance, least=2, seed=seed)
    assert sizes.min() >= 2
    for partition in (
        partitions.iid(sizes, seed=seed),
        partitions.shards(labels, sizes, each=2, seed=seed),
        partitions.dirichlet(labels, sizes, alpha=alpha, seed=seed),
    ):
        assert [len(rows) for rows in partition.values()] == sizes.tolist()
        assert sorted(np.concatenate(list(partition.values()))) == list(range(len(labels)))


def test_sizes_are_equal_or_log_normal():
    assert set(partitions.client_sizes(1003, clients=10, seed=0)) == {100, 101}
    sizes = partitions.client_sizes(10**7, clients=2000, imbalance=0.8, seed=0)
    assert np.log(sizes).std() == pytest.approx(0.8, rel=0.05)
    with pytest.raises(PocketfedError, match="5 examples are too few for 6 clients"):
        partitions.client_sizes(5, clients=6, seed=0)


@pytest.mark.parametrize("each", [1, 2, 4])
def test_shards_give_a_client_that_many_classes_at_most(each):
    partition = partitions.shards(LABELS, np.full(100, 200), each=each, seed=0)
    assert np.count_nonzero(mixes(partition), axis=1).max() == each


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_mixes_have_the_distributions_variance(alpha):
    early = mixes(partitions.dirichlet(LABELS, np.full(400, 50), alpha=alpha, seed=0))[:250]
    assert early.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


def test_the_seed_decides_the_deal():
    first, again, other = (partitions.iid(np.full(2, 50), seed=seed)["0"].tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_natural_clients_keep_their_rows_in_order():
    found = natural(np.array([10.0, 2.0, 10.0]))
    assert [(name, rows.tolist()) for name, rows in found.items()] == [("2", [1]), ("10", [0, 2])]
    for owners in [1.0, np.nan], ["a", ""]:
        with pytest.raises(PocketfedError):
            natural(np.array(owners))
