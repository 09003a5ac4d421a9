"""The plan, and running it on LiteRT. Nothing here needs TensorFlow."""
