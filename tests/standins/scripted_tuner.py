"""The `tuner` command with the scripted back end in ONNX Runtime's place."""

from tests.standins.scripted import REGISTRATION
from tuner.backends import BACKENDS, choice
from tuner.cli.main import main

if __name__ == "__main__":
    BACKENDS["onnxruntime"] = REGISTRATION
    choice.is_tensorrt_installed = lambda: False
    main()
