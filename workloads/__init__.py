"""Solvers whose inner step is an ONNX graph worth tuning. Private: use `tuner workload` and `tuner bubble`."""
