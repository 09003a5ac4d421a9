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
        advice = "use printable characters, with no space at either end"
        if (length := len(escaped(name)) if name.isprintable() else 0) > MAX_ESCAPED_LENGTH:
            fits = sum(
                len(escaped(name[: end + 1])) <= MAX_ESCAPED_LENGTH for end in range(MAX_ESCAPED_LENGTH)
            )
            advice = (
                f"it takes {length:,} bytes in a topic, where {MAX_ESCAPED_LENGTH} fit and a letter "
                f"outside ASCII takes 6 to 12; shorten it to {fits} characters"
            )
        raise PocketfedError(f"{name!r:.60} cannot be a {kind}: {advice}")
    return name
