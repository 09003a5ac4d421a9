"""The server of a fleet."""
