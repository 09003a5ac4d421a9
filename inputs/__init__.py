"""Data: reading each file format, encoding it for a model, and dividing it among clients."""
