import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.core.randomness import Epoch
from pocketfed.runtime.signatures import calls


@given(
    st.integers(1, 30),
    st.integers(1, 3),
    st.integers(1, 12) | st.just("full"),
    st.integers(1, 12),
    st.integers(1, 4),
)
def test_steps_spell_out_each_epochs_batches(examples, epochs, batch_size, rows, steps):
    random = np.random.default_rng(examples)
    labels = random.integers(0, 4, examples)
    orders = [Epoch(random.permutation(examples), 100 + number) for number in range(epochs)]
    size = examples if batch_size == "full" else batch_size
    expected = [
        (epoch.seed, number, epoch.order[start : start + size].tolist())
        for epoch in orders
        for number, start in enumerate(range(0, examples, size))
    ]
    found, batch = [], []
    for call in calls(orders, labels, batch_size=batch_size, steps=steps, rows=rows):
        assert call.rows.shape == call.mask.shape == (steps, rows)
        for taken, mask, count, (seed, number, first), length, ends in zip(*call, strict=True):
            if mask.any():
                whole = expected[len(found)][2]
                assert (first, count, length) == (len(batch), labels[whole].sum(), len(whole))
                batch += taken[mask == 1].tolist()
                if ends:
                    found.append((seed, number, batch))
                    batch = []
    assert found == expected
