"""Graphs of LiteRT ops with fixed shapes, which simplify themselves as they are built. NumPy only."""
