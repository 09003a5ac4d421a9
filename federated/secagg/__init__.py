"""Secure aggregation (Bonawitz et al., 2017): bytes in, bytes out, and no I/O."""
