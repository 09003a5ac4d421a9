"""The TensorFlow side of a model: its architecture, its task, and the one training step."""
