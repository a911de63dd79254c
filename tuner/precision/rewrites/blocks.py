"""NVFP4: blocks of 16 values that share an fp8 scale, under one float32 scale for the tensor."""

from collections.abc import Collection
from functools import partial

import numpy as np
import onnx.parser
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.editor import operand
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import unseen_inputs
from tuner.precision.rewrites.half import InHalf, is_wide_matrix, set_matrix
from tuner.precision.rewrites.scales import as_scale, largest, quantise

_BLOCK = 16
_SCALE = ir.DataType.FLOAT8E4M3FN
# TensorRT has this operator built in. Its definition lets any other runtime check the saved model.
_QUANTISER = """<domain: "trt", opset_import: ["" : 23]>
TRT_FP4DynamicQuantize <axis, block_size, scale_type> (x, overall) => (values, scales) {
    blocked = Constant<value_ints = [0, -1, 16]>()  last = Constant<value_ints = [-1]>()
    largest = Constant<value_float = 6.0>()  least = Constant<value_float = 0.001953125>()
    wide = Cast<to = 1>(x)  magnitudes = Abs(wide)  blocks = Reshape(magnitudes, blocked)
    peaks = ReduceMax<keepdims = 0>(blocks, last)  steps = Div(peaks, largest)  relative = Div(steps, overall)
    positive = Max(relative, least)  scales = Cast<to = 17>(positive)  rounded = DequantizeLinear(scales, overall)
    LAST_STEP
}"""
_TO_FP4 = "values = QuantizeLinear<axis = 1, block_size = 16, output_dtype = 23>(wide, rounded)"
# fp4 steps by a half up to 2, by one up to 4, and by two up to 6.
_TO_FP4_VALUES_IN_FP8 = """
    half = Constant<value_float = 0.5>()  one = Constant<value_float = 1.0>()  two = Constant<value_float = 2.0>()
    four = Constant<value_float = 4.0>()  lowest = Neg(largest)
    signed = Reshape(wide, blocked)  column = Unsqueeze(rounded, last)  scaled = Div(signed, column)
    clipped = Clip(scaled, lowest, largest)  size = Abs(clipped)
    is_small = Less(size, two)  is_middle = Less(size, four)
    coarse = Where(is_middle, one, two)  step = Where(is_small, half, coarse)
    counts = Div(clipped, step)  whole = Round(counts)  on_grid = Mul(whole, step)
    shape = Shape(wide)  rows = Reshape(on_grid, shape)  values = Cast<to = 17>(rows)
"""


def quantiser_in_fp8() -> ir.Function:
    """The same values, for a runtime that has no fp4."""
    return _quantiser(_TO_FP4_VALUES_IN_FP8)


def _quantiser(last_step: str) -> ir.Function:
    return ir.serde.deserialize_function(onnx.parser.parse_function(_QUANTISER.replace("LAST_STEP", last_step)))


class Blocks(InHalf):
    """Both operands of each matrix product. The input's block scales are found anew on each run."""

    scheme = Scheme.BLOCKS
    clips = True

    def takes(self, operator: Operator) -> bool:
        return is_wide_matrix(operator) and operator.channels[0] % _BLOCK == 0

    def watch(self, network: Network, calibration: Calibration) -> None:
        super().watch(network, calibration)
        for operator in self.operators(network).values():
            calibration.watch_distribution(operator.data)

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        return unseen_inputs(network, nodes)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        # Taken before the casts go in, whose results were not measured.
        ranges = {node: network.clipped(operand(node, 0)) for node in chosen}
        types = self.to_half(network, chosen, chosen)
        quantiser = _quantiser(_TO_FP4)
        network.model.functions[quantiser.identifier()] = quantiser
        for node, (low, high) in ranges.items():
            node.replace_input_with(0, self._input(network, node, max(high, -low), types[node]))
            set_matrix(node, self._weight(network, node, types[node]))

    def _input(self, network: Network, node: ir.Node, peak: float, dtype: ir.DataType) -> ir.Value:
        add = partial(network.add, node)
        data = operand(node, 0)
        overall = network.constant(self._overall(peak))
        rows = network.reshape(node, data, [-1, network.operators[node].channels[0]])
        layout = {"axis": -1, "block_size": _BLOCK}
        quantiser = add("trt.TRT_FP4DynamicQuantize", rows, overall, outputs=2, scale_type=_SCALE, **layout).producer()
        assert quantiser
        values, scales = quantiser.outputs
        steps = add("DequantizeLinear", scales, overall)
        rounded_rows = add("DequantizeLinear", values, steps, **layout)
        return add("Reshape", add("Cast", rounded_rows, to=dtype), add("Shape", data))

    def _weight(self, network: Network, node: ir.Node, dtype: ir.DataType) -> ir.Value:
        add = partial(network.add, node)
        operator = network.operators[node]
        values, scales, overall = network.once((self, operator.name), partial(self._rounded, operator))
        steps = add("DequantizeLinear", network.constant(scales), network.constant(overall))
        weight = add("DequantizeLinear", network.constant(values), steps, axis=0, block_size=_BLOCK)
        return add("Cast", weight, to=dtype)

    def _rounded(self, operator: Operator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        matrix = operator.matrix()
        blocks = matrix.reshape(-1, _BLOCK, matrix.shape[1])
        overall = self._overall(np.abs(matrix).max())
        scales = as_scale(np.abs(blocks).max(1) / largest(self.element) / overall, _SCALE)
        values = quantise(blocks, (scales.astype(np.float32) * overall)[:, None], self.element).reshape(matrix.shape)
        return values, scales, overall

    def _overall(self, peak: float) -> np.ndarray:
        return as_scale(peak / largest(self.element) / largest(_SCALE))
