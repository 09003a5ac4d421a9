import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.core.errors import PocketfedError
from pocketfed.runtime.model_spec import ModelSpec, TensorSpec

SHAPES = st.lists(st.integers(0, 3), max_size=3).map(tuple)


def spec_of(*tensors):
    specs = tuple(TensorSpec(f"t{index}", *tensor) for index, tensor in enumerate(tensors))
    return ModelSpec(tensors=specs, task="regression", input_shape=(1,), label_shape=())


@given(st.lists(st.tuples(SHAPES, st.sampled_from(["trainable", "frozen", "statistic"]))))
def test_the_vector_holds_trainable_tensors_and_then_statistics(tensors):
    spec = spec_of(*tensors, ((2,), "trainable"))
    weights = [
        np.random.default_rng(index).random(each.shape, np.float32) for index, each in enumerate(spec.tensors)
    ]
    by_role = [
        weights[i]
        for role in ("trainable", "statistic")
        for i, t in enumerate(spec.tensors)
        if t.role == role
    ]
    vector = spec.flatten(weights)
    assert vector.tolist() == [number for tensor in by_role for number in np.ravel(tensor).tolist()]
    for tensor, before, after in zip(spec.tensors, weights, spec.unflatten(vector * 2, weights), strict=True):
        np.testing.assert_array_equal(after, before * np.float32(1 if tensor.role == "frozen" else 2))


def test_weights_of_another_model_are_refused():
    spec = spec_of(((2, 3), "trainable"))
    with pytest.raises(PocketfedError, match=r"t0 must have shape \(2, 3\), not \(3, 2\)"):
        spec.flatten([np.zeros((3, 2))])
    with pytest.raises(PocketfedError, match="1 weight tensors, not 0"):
        spec.flatten([])
    with pytest.raises(PocketfedError, match="takes 6 weights"):
        spec.unpack(np.zeros(7, np.float32))
