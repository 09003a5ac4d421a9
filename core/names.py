"""Names of devices and fleets, which users choose and which end up in topics, files and terminals."""

from urllib.parse import quote

from pocketfed.core.errors import PocketfedError

# Two escaped names and a prefix must fit the 256 bytes that some brokers allow a topic.
MAX_ESCAPED_LENGTH = 112


def escaped(name: str) -> str:
    """`name` with everything percent-encoded that a topic, a file name or an ACL could read as syntax."""
    return quote(name, safe="")


def is_name(name: str) -> bool:
    return name.isprintable() and name == name.strip() and 0 < len(escaped(name)) <= MAX_ESCAPED_LENGTH


def checked_name(name: str, kind: str) -> str:
    if not is_name(name):
        raise PocketfedError(
            f"{name!r:.60} cannot be a {kind}: use 1 to {MAX_ESCAPED_LENGTH} printable characters "
            "(fewer if they are not ASCII letters or digits) with no space at either end"
        )
    return name
