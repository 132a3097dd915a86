"""Lowering of an ONNX graph to Python code that calls the functions in `ops`."""
