"""How the adapters of ONNX, TensorFlow and NumPy describe and run a model, and how a model changes its framework."""
