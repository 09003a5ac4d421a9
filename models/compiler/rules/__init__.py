"""The rules that translate TensorFlow's ops into the IR, one for each op. Importing a module adds its rules.

A rule takes the op's inputs in order, and as keyword-only arguments those of its attributes that it needs.
It may also ask for `exact`, which says whether equal inputs must give equal outputs, and zeros give zero.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """Declares a function to be the rule for the TensorFlow ops with these names."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register
