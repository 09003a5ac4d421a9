"""Keras models: architectures, tasks, tracing, and the compiler to .tflite. All of it needs TensorFlow."""
