"""Examples, the files they come from, and their partition over clients."""
