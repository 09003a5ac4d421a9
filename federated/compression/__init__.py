"""Weights and updates as bytes: one codec for the wire and for the simulator."""
