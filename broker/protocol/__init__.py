"""The wire protocol, without I/O. docs/protocol.md is its specification."""
