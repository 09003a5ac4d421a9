"""Resolves `training.class_weight` into a weight for each class that a model tells apart."""

from collections.abc import Mapping, Sequence

import numpy as np

from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import suggestion
from pocketfed.runtime.model_spec import ModelSpec


def balanced(label_mix: Mapping[str, Sequence[int]] | None, names: Sequence[str]) -> dict[str, float]:
    """Weights that give each class of the sample the same total, as scikit-learn's do."""
    if label_mix is None:
        raise PocketfedError(
            'training.class_weight = "balanced" needs one class for each example; remove it, or give a table'
        )
    counts = np.sum(list(label_mix.values()), axis=0)
    share = counts.sum() / np.count_nonzero(counts)
    named = zip(_all_names(names, len(counts)), counts, strict=False)
    return {name: float(f"{share / count:.7g}") for name, count in named if count}


def by_class(table: Mapping[str, float], names: Sequence[str], spec: ModelSpec) -> tuple[float, ...]:
    """The weights in the order of the classes. A class that the table leaves out has a weight of 1."""
    if spec.classes is None or (spec.task == "binary" and spec.label_shape):
        kind = "in regression" if spec.classes is None else "with several binary outputs"
        raise PocketfedError(f"training.class_weight has no effect {kind}; remove it")
    names = _all_names(names, spec.classes)
    for name in table.keys() - set(names):
        advice = suggestion(name, names) or f"; the classes are {', '.join(names):.200}"
        raise PocketfedError(f"training.class_weight names {name!r:.60}, which is not a class{advice}")
    weights = tuple(table.get(name, 1.0) for name in names)
    if not any(weights):
        raise PocketfedError("training.class_weight is 0 for every class, so nothing would be learnt")
    return weights


def _all_names(names: Sequence[str], classes: int) -> list[str]:
    return [*names, *map(str, range(len(names), classes))]
