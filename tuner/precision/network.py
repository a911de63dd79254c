"""A model while it is being converted."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from tuner.graph.constants import Constant, constant
from tuner.graph.editing import Editor
from tuner.precision.operators import heavy_operators
from tuner.precision.plan import Measured


class Network(Editor):
    """An editor that knows the heavy operators and what calibration found. `folder` holds the weights."""

    def __init__(self, model: ir.Model, folder: Path, measured: Mapping[str, Measured] | None = None) -> None:
        super().__init__(model)
        self.folder = folder
        self.operators = {operator.node: operator for operator in heavy_operators(model, folder)}
        self._measured = defaultdict(Measured, measured or {})

    def fixed(self, value: ir.Value | None) -> Constant | None:
        return constant(value, self.folder)

    def measured(self, value: ir.Value) -> Measured:
        """With no samples, a placeholder."""
        return self._measured[str(value.name)]
