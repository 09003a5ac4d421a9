"""The one exception that users are meant to see."""


class PocketfedError(Exception):
    """A fault that the user can put right. The message is one line and names the cause."""
