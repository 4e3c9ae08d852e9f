"""The ONNX adapter. The model is read in C++, so it needs neither the onnx package nor a framework."""
