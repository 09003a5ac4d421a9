"""Simulating a grid of settings, on this machine or on a cluster."""
