"""Runs as pages and pictures: the report, and the live page of a fleet."""
