"""The exceptions that users are meant to see."""

import contextlib
from collections.abc import Iterator


class PocketfedError(Exception):
    """A fault that the user can put right. The message is one line and names the cause."""


class DivergedError(PocketfedError):
    def __init__(self, round_number: int, evidence: str) -> None:
        super().__init__(f"training diverged in round {round_number}: {evidence}; lower the learning rate")


@contextlib.contextmanager
def explained(context: object, *faults: type[Exception]) -> Iterator[None]:
    """Report operating-system errors, our own and the given `faults` as "context: cause"."""
    try:
        yield
    except OSError as fault:
        raise PocketfedError(f"{context}: {fault.strerror or fault}") from fault
    except Exception as fault:
        if not isinstance(fault, (PocketfedError, *faults)):
            raise
        raise PocketfedError(f"{context}: {fault}") from fault


def missing_install(what: str, extra: str, *, then: str = "") -> PocketfedError:
    line = f'pip install ".[{extra}]"{then}'
    return PocketfedError(f"{what} needs the {extra} install; in pocketfed's checkout, run: {line}")
