"""What users can do. Each module holds one function of the Python API, which a command wraps."""
