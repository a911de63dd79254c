"""ONNX Runtime on the CPU. Importing this package, `options` or `usage` loads nothing heavy."""

import os

# The runtime reads this once, when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
