"""An ONNX model in memory: opening it, its inputs and outputs, and its weights."""
