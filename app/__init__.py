"""Federated learning that reaches real devices."""
