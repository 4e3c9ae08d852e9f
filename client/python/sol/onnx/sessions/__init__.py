"""ONNX Runtime's Python interface, on SOL's plans. Importing a module here imports ONNX Runtime, if it is installed."""
