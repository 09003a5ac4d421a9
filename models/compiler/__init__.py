"""The compiler from traced TensorFlow graphs to .tflite files of built-in ops."""
