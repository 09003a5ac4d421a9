"""The exceptions that users are meant to see."""

import contextlib
import errno
from collections.abc import Iterator


class PocketfedError(Exception):
    """A fault that the user can put right. The message is one line and names the cause."""


class PeerError(Exception):
    """A device or a coordinator sent something that breaks the protocol. That is no mistake of the user's."""


class DivergedError(PocketfedError):
    def __init__(self, round_number: int, evidence: str) -> None:
        super().__init__(f"training diverged in round {round_number}: {evidence}; lower the learning rate")


class ResourceError(PocketfedError):
    """The machine has run out of memory or disk space, whatever it was doing at the time."""


@contextlib.contextmanager
def reporting_shortages(place: object = None) -> Iterator[None]:
    """Raise `ResourceError` for a lack of memory or disk space. `place` stands in for an unnamed file."""
    try:
        yield
    except (MemoryError, OSError) as fault:
        if not isinstance(fault, OSError) or fault.errno == errno.ENOMEM:
            raise ResourceError(
                "out of memory; close other programs, or use less data or a smaller model or batch"
            ) from fault
        if fault.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = fault.filename or place
        cause = f"{place}: {fault.strerror}" if place else fault.strerror
        raise ResourceError(f"out of disk space ({cause}); free some, and try again") from fault


@contextlib.contextmanager
def explained(context: object, *faults: type[Exception]) -> Iterator[None]:
    """Report operating-system errors, our own and the given `faults` as "context: cause".

    A `ResourceError` gets no context, which would put the blame on that.
    """
    try:
        with reporting_shortages(context):
            yield
    except OSError as fault:
        raise PocketfedError(f"{context}: {fault.strerror or fault}") from fault
    except Exception as fault:
        if isinstance(fault, ResourceError) or not isinstance(fault, (PocketfedError, *faults)):
            raise
        raise PocketfedError(f"{context}: {fault}") from fault


def missing_install(what: str, extra: str) -> PocketfedError:
    line = "python scripts/install.py" if extra == "workstation" else f'pip install ".[{extra}]"'
    return PocketfedError(f"{what} needs the {extra} install; in pocketfed's checkout, run: {line}")
