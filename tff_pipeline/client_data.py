"""Taking clients from a `tff.simulation.datasets.ClientData`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.federation import Federation, federation_from

_ROWS_AT_ONCE = 4096


def federation_of(clients: Any, test: Any | None) -> Federation:
    """`test` is a ClientData too, or one tf.data.Dataset."""
    held = {str(name): _examples(clients.create_tf_dataset_for_client(name)) for name in clients.client_ids}
    if test is not None and not isinstance(test, tf.data.Dataset):
        test = test.create_tf_dataset_from_all_clients(seed=0)
    return federation_from(
        {name: examples for name, examples in held.items() if examples is not None},
        None if test is None else _examples(test),
    )


def _examples(dataset: tf.data.Dataset) -> Examples | None:
    spec = dataset.element_spec
    keys: Any = ("x", "y") if isinstance(spec, Mapping) else (0, 1)
    fits = (
        set(keys) <= spec.keys() if isinstance(spec, Mapping) else isinstance(spec, tuple) and len(spec) == 2
    )
    if not fits or not all(isinstance(spec[key], tf.TensorSpec) for key in keys):
        raise PocketfedError(
            "each element of a dataset must be one example, as a pair of tensors (x, y) or a mapping "
            f"with those keys, not {spec!r:.200}; ClientData.preprocess can make it so"
        )
    batches = list(dataset.batch(_ROWS_AT_ONCE).as_numpy_iterator())
    return Examples(*(np.concatenate([batch[key] for batch in batches]) for key in keys)) if batches else None
