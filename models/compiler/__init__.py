"""Compiles traced TensorFlow graphs to .tflite files of built-in ops. `compile.py` is the place to start."""
