"""Refitting. A stripped engine computes nothing until it has been refitted from a model with its own nodes."""

from tensorrt._base import Bound


class Refitter(Bound):
    def __init__(self, engine, logger):
        self._engine, self._logger, self._has_weights = engine, logger, False

    def refit_cuda_engine(self):
        self._engine._lacks_weights &= not self._has_weights
        return self._has_weights


class OnnxParserRefitter(Bound):
    def __init__(self, refitter, logger):
        self._refitter, self._logger = refitter, logger

    def refit_from_file(self, model):
        import onnx

        names = {node.name for node in onnx.load(model).graph.node}
        if names != {name for name, _ in self._refitter._engine._header["nodes"]}:
            return self._error("Failed to refit: the model's weights are not the engine's", False)
        self._refitter._has_weights = True
        return True
