"""What the adapters of ONNX, TensorFlow and NumPy share, and what takes a model from one framework to another."""
