"""How each TensorFlow op is said in built-in ops.

A rule takes the op's inputs in order, and as keyword-only arguments those of its attributes that it needs.
One more, `exact`, says whether equal inputs must give equal outputs, and zeros give zero.
"""

from collections.abc import Callable
from typing import Any

from pocketfed.models.compiler.rules import activations, arrays, lists, maths, networks

RULES: dict[str, Callable[..., Any]] = {
    **activations.RULES,
    **arrays.RULES,
    **lists.RULES,
    **maths.RULES,
    **networks.RULES,
}
