"""TensorRT and TensorRT-RTX. Neither is imported until it is needed."""
