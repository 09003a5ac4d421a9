"""The intermediate representation (IR): graphs of LiteRT ops with fixed shapes. It needs only NumPy."""
