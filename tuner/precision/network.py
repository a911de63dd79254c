"""A model while it is being converted."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from tuner.graph.constants import Array, Constants
from tuner.graph.dependence import data_tensors, depths
from tuner.graph.editor import Editor
from tuner.graph.ir_model import inferred_types
from tuner.precision.angles import angle_nodes
from tuner.precision.enclosed import enclosed_operators
from tuner.precision.operators import heavy_operators
from tuner.precision.plan import Measured
from tuner.precision.region import ATTENTION, CALIBRATION
from tuner.precision.rounded_weights import RoundedWeights
from tuner.precision.tables import find_tables, find_ties
from tuner.precision.trained import prequantised_operators

_UNKNOWN_TYPE = (0, None)


class Network(Editor):
    """An editor that knows the heavy operators and what calibration found. `folder` holds the weights."""

    def __init__(
        self,
        model: ir.Model,
        folder: Path,
        measured: Mapping[str, Measured] | None = None,
        method: str = CALIBRATION.default,
        rounded: RoundedWeights | None = None,
        attention: str = ATTENTION.default,
    ) -> None:
        super().__init__(model)
        self.folder = folder
        self.method = method
        self.quantises_attention = attention != ATTENTION.default
        self.is_measured = bool(measured)
        self._measured = measured or {}
        self._rounded = rounded or RoundedWeights()
        self.find_operators()

    def find_operators(self) -> None:
        """Needed again after an edit that makes a tensor constant."""
        self.constants = Constants(self.model, self.folder)
        self.operators = {operator.node: operator for operator in heavy_operators(self.model, self.constants)}
        """The products and the convolutions."""
        prequantised = prequantised_operators(self.model, self.constants)
        self.products = self.operators | {operator.node: operator for operator in prequantised}
        """Those, and the ones that came quantised."""
        self.angle_nodes = angle_nodes(self.model.graph, self.operators)
        """No rewrite may convert these."""
        self.tables = [table for table in find_tables(self.model, self.constants) if table.node not in self.angle_nodes]
        self.ties = find_ties(self.model, self.tables, self.operators.values())
        tied = {table for tables in self.ties.values() for table in tables}
        others = enclosed_operators(self.model, self.constants) + [table for table in self.tables if table not in tied]
        self.all_operators = self.products | {operator.node: operator for operator in others}
        """The products, the convolutions, and the operators of every other kind that can have a region."""

    def measured(self, value: ir.Value) -> Measured:
        """With no samples, a placeholder."""
        if not self.is_measured:
            return Measured(-1.0, 1.0)
        return self._measured.get(str(value.name)) or Measured(unexercised=value.name)

    def once(self, key: object, compute: Callable[[], Sequence[Array]]) -> tuple[Array, ...]:
        """Arrays that only the first route to need them computes. The key's repr must tell them from all others."""
        return self._rounded.get(key, compute)

    def clipped(self, value: ir.Value) -> tuple[float, float]:
        """The range to quantise, by the route's calibration method."""
        return self.measured(value).clipped(self.method)

    @cached_property
    def data(self) -> set[ir.Value]:
        return data_tensors(self.model.graph)

    @cached_property
    def depths(self) -> dict[ir.Value, int]:
        return depths(self.model.graph, self.operators)

    def element_type(self, value: ir.Value) -> int:
        """0 where it is not known."""
        constant = self.constants.get(value)
        if constant:
            return constant.dtype
        return self._types.get(str(value.name), _UNKNOWN_TYPE)[0]

    def rank(self, value: ir.Value) -> int | None:
        constant = self.constants.get(value)
        if constant:
            return len(constant.shape)
        return self._types.get(str(value.name), _UNKNOWN_TYPE)[1]

    @cached_property
    def _types(self) -> dict[str, tuple[int, int | None]]:
        return inferred_types(self.model)
