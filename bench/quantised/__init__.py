"""Quantized inference beside ONNX Runtime and OpenVINO: its speed, its error, and the size of its weights."""
