"""What the CPU's rewrites of matrix products share: an input that is evened out, and a head's tied table."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.graph.editor import attribute, sole_reader, standard_type
from tuner.precision.calibration import Calibration, Runs
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.plan import Evening
from tuner.precision.products import in_float32
from tuner.precision.rewrites import outliers
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.rounding_error import Grid
from tuner.precision.tables import replace_lookup, weight_source

_JUDGED_COLUMNS = 96
"""So many show the error about as well as all."""
WEIGHTS_AT_ONCE = 1 << 20
"""Rounding makes several copies, which for a whole vocabulary would outgrow the model."""


class Rounded(NamedTuple):
    """A matrix, as the kernel takes it."""

    values: Array
    scales: Array


class Parts(NamedTuple):
    """A matrix, split as an `Evening` says."""

    rounded: Rounded
    float_rows: Array
    offset: Array
    """The centre's product, or empty where there is none to add."""


@dataclass(frozen=True)
class EvenedProduct(Rewrite):
    """A subclass says how its kernel rounds, stores and multiplies."""

    care: outliers.Care = field(default=outliers.USUAL, kw_only=True)

    @abstractmethod
    def grid(self, operator: Operator) -> Grid: ...

    @abstractmethod
    def round(self, operator: Operator, columns: Array) -> Rounded:
        """Some columns of the operator's matrix."""

    @abstractmethod
    def join(self, slices: Sequence[Rounded]) -> Rounded: ...

    @abstractmethod
    def multiply(self, network: Network, operator: Operator, data: ir.Value, matrix: Rounded) -> ir.Value: ...

    @abstractmethod
    def columns(self, network: Network, table: Operator, matrix: Rounded) -> ir.Value:
        """The matrix's columns at the indices that the table is read with, in float32."""

    def watch(self, network: Network, calibration: Calibration) -> None:
        by_input = defaultdict(list)
        for operator in self.operators(network).values():
            if operator.is_matrix:
                by_input[operator.data].append(operator)
        for data, products in by_input.items():
            name = self._evening_name(products[0])
            calibration.watch_runs(data, products[0].channels[0], name, partial(self._choose, products))

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        operators = [network.operators[node] for node in chosen]
        # Before the first edit, after which a product may no longer read the tensor that was measured.
        sharing = _sharing_weights(network, operators)
        evenings = {leader: self._evening(network, leader) for leader in sharing}
        for leader, members in sharing.items():
            evening = evenings[leader]
            values, scales, *rest = network.once((self, leader.name), partial(self._split, leader, evening))
            parts = Parts(Rounded(values, scales), *rest)
            for operator in members:
                own_parts = self.fold_offset(network, operator, parts)
                in_float32(network, operator, partial(self.product, network, operator, evening, own_parts))
                for table in self.tied_tables(network, operator):
                    replace_lookup(network, table, partial(self._lookup, network, table, evening, parts))

    def tied_tables(self, network: Network, head: Operator) -> Sequence[Operator]:
        """Those that read the head's rounded weights, so that the file need not hold them twice."""
        return network.ties.get(head.node, ())

    def fold_offset(self, network: Network, operator: Operator, parts: Parts) -> Parts:
        """Let the product's own bias add the offset, which saves a pass over the result. Gives what is left to do."""
        place = _bias_place(operator)
        if not place or not parts.offset.size:
            return parts
        node, index = place
        bias = network.constants.get(node.inputs[index])
        # In float16, the result less the offset may overflow.
        if not bias or bias.dtype != ir.DataType.FLOAT or bias.shape != parts.offset.shape:
            return parts
        node.replace_input_with(index, network.constant(bias.read() + parts.offset))
        return parts._replace(offset=np.zeros(0, np.float32))

    def product(self, network: Network, operator: Operator, evening: Evening, parts: Parts, data: ir.Value) -> ir.Value:
        add = partial(network.add, operator.node)
        if evening.centre:
            data = add("Sub", data, network.constant(evening.centre, np.float32))
        evened = data
        if evening.divisors or evening.in_float:
            evened = add("Mul", data, network.constant(_factors(evening, operator.channels[0])))
        result = self.multiply(network, operator, evened, parts.rounded)
        if parts.offset.size:
            result = add("Add", result, network.constant(parts.offset))
        if evening.in_float:
            loud = add("Gather", data, network.constant(evening.in_float, np.int64), axis=-1)
            result = add("Add", result, add("MatMul", loud, network.constant(parts.float_rows)))
        return result

    def _lookup(self, network: Network, table: Operator, evening: Evening, parts: Parts) -> ir.Value:
        add = partial(network.add, table.node)
        width = table.channels[1]
        rows = self.columns(network, table, parts.rounded)
        if evening.divisors:
            rows = add("Mul", rows, network.constant(_factors(evening, width)))
        if evening.in_float:
            loud = add("Gather", add("Transpose", network.constant(parts.float_rows)), table.data)
            places = np.arange(width) == np.array(evening.in_float)[:, None]
            rows = add("Add", rows, add("MatMul", loud, network.constant(places, np.float32)))
        return rows

    def _evening(self, network: Network, operator: Operator) -> Evening:
        if not operator.is_matrix:
            return Evening()
        return network.measured(operator.data).evenings.get(self._evening_name(operator), Evening())

    def _evening_name(self, operator: Operator) -> str:
        return repr((self.grid(operator), self.care))

    def _split(self, operator: Operator, evening: Evening) -> list[Array]:
        matrix = operator.matrix()
        inputs, outputs = operator.channels
        gains = np.array(evening.divisors or np.ones(inputs), np.float32)
        gains[evening.in_float] = 0
        step = math.ceil(WEIGHTS_AT_ONCE / inputs)
        slices = []
        for start in range(0, outputs, step):
            slices.append(self.round(operator, matrix[..., start : start + step] * gains[:, None]))
        offset = np.zeros(0, np.float32)
        if evening.centre:
            offset = np.array(evening.centre, np.float32) @ matrix
        return [*self.join(slices), matrix[..., evening.in_float, :], offset]

    def _choose(self, products: Sequence[Operator], runs: Runs) -> Evening:
        inputs = products[0].channels[0]
        widths = [operator.channels[1] for operator in products]
        step = math.ceil(sum(widths) / _JUDGED_COLUMNS)
        weights = np.concatenate([operator.matrix(step) for operator in products], axis=1)
        size = inputs * sum(widths)
        elements = runs.usual_rows * (inputs + sum(widths))
        time = sum(self.speed.times(size, self.bits_read(products[0]), runs.usual_rows * size, elements))
        return outliers.choose(self.grid(products[0]), self.care, runs, outliers.Products(weights, widths, time))


def _factors(evening: Evening, channels: int) -> Array:
    """What the input is multiplied by. Zeros keep the float channels from setting the range of the others."""
    factors = 1 / np.array(evening.divisors or np.ones(channels), np.float32)
    factors[evening.in_float] = 0
    return factors


def _bias_place(product: Operator) -> tuple[ir.Node, int] | None:
    """The node, and the position among its inputs, of what is next added to the product."""
    node = product.node
    if product.bias and attribute(node, "beta", 1) == 1:
        return node, 2
    reader = sole_reader(product.result)
    if reader and standard_type(reader) == "Add":
        return reader, 1 - reader.inputs.index(product.result)
    return None


def _sharing_weights(network: Network, operators: Sequence[Operator]) -> dict[Operator, list[Operator]]:
    """Products of one matrix, as in a merged decoder's branches, are evened out as the busiest, and stored once."""
    groups: dict[object, list[Operator]] = defaultdict(list)
    for operator in operators:
        groups[weight_source(operator)].append(operator)
    sharing = {}
    for members in groups.values():
        leader = max(members, key=lambda operator: network.measured(operator.data).runs)
        sharing[leader] = members
    return sharing
