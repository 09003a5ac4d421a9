"""The round loop and its seams: backends, aggregators and metrics."""
