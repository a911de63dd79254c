"""Embedding tables, and the heads that are tied to them.

A table is a fixed matrix that a `Gather` reads rows of. A tied head multiplies by the same matrix, transposed. The two
then belong to the head's region, and the file holds their weights once. Any other table has a region of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Constants
from tuner.graph.editor import Editor, attribute, operand, standard_type
from tuner.graph.ir_model import opset
from tuner.precision.operators import Operator

LOOKUP_OPSET = 11
"""The first that has what unpacks a row."""
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_MIN_WEIGHTS = 1 << 16
"""A smaller table would save under 200 KiB."""
_MIN_WIDTH = 16
"""In a narrower one, the scales take much of what is saved."""
_KEEPS_THE_ORDER = (
    *("Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"),
    *("Add", "Div", "LogSoftmax", "Mul", "Softmax", "Tanh"),
)
"""What may lie between a head and the model's output: moves, and then a bias, a temperature or a cap."""
_MAX_STEPS_TO_OUTPUT = 6
_MIN_VOCABULARY = 4096
"""Few classifiers have so many classes, and few tokenisers have less."""

OWN_WEIGHT = "tuner.own_weight"
"""In the metadata of a head that was tied here: the name of the copy that it read, which may name its region."""

Ties = dict[ir.Node, list[Operator]]
"""For each tied head, the lookups that are converted with it."""


class Table(Operator):
    """One `Gather` from a table. Its data is the indices, and it counts as a product of one input for each."""

    @property
    def family(self) -> str:
        return "table"

    @property
    def data(self) -> ir.Value:
        return operand(self.node, 1)

    @property
    def channels(self) -> tuple[int, int]:
        return 1, self.weight.shape[1]

    @property
    def weights_read(self) -> int:
        return self.weight.shape[1]


def find_tables(model: ir.Model, constants: Constants) -> list[Operator]:
    """In the order in which they run, the main graph's first."""
    tables: list[Operator] = []
    for graph in model.graphs():
        for node in graph:
            if standard_type(node) != "Gather" or attribute(node, "axis", 0) != 0 or node.inputs[1] in constants:
                continue
            weight = constants.get(node.inputs[0])
            if not weight or weight.dtype not in _FLOATS or len(weight.shape) != 2:
                continue
            table = Table(node, weight, None, is_nested=graph is not model.graph)
            if table.size >= _MIN_WEIGHTS and table.channels[1] >= _MIN_WIDTH:
                tables.append(table)
    return tables


def stored_table(operator: Operator) -> ir.Value | None:
    """The tensor that a lookup reads, or the one with a row for each of a product's outputs, if the graph has that."""
    if isinstance(operator, Table):
        return _behind_identities(operand(operator.node, 0))
    weight = _behind_identities(operand(operator.node, 1))
    if operator.output_axis == 0:
        return weight
    source = weight.producer()
    if source and standard_type(source) == "Transpose" and tuple(attribute(source, "perm", (1, 0))) == (1, 0):
        return _behind_identities(operand(source, 0))
    return None


def weight_source(product: Operator) -> Hashable:
    """The same for products that multiply by one stored matrix in the same way."""
    rows = stored_table(product)
    return rows or _behind_identities(operand(product.node, 1)), rows is None, attribute(product.node, "alpha", 1)


def find_ties(model: ir.Model, tables: Sequence[Operator], products: Iterable[Operator]) -> Ties:
    """Where a table has several heads, as in a merged decoder, each lookup goes with the head of its own branch."""
    if not tables or opset(model) < LOOKUP_OPSET:
        return {}
    heads = defaultdict(list)
    for product in products:
        if product.is_matrix and attribute(product.node, "alpha", 1) == 1:
            heads[stored_table(product)].append(product.node)
    ties: Ties = {}
    for table in tables:
        own_heads = heads[stored_table(table)]
        for head in own_heads:
            ties.setdefault(head, [])
        nearby = [head for head in own_heads if head.graph is table.node.graph] or own_heads
        if nearby:
            ties[nearby[0]].append(table)
    return ties


def tie_copies(editor: Editor, tables: Sequence[Operator], products: Iterable[Operator]) -> bool:
    """An exporter may give a tied head a copy of the table. Let it read the table itself. Whether any head now does."""
    is_changed = False
    for head in filter(is_head, products):
        for table in tables:
            stored = stored_table(table)
            assert stored
            is_visible = stored.graph in (editor.model.graph, head.node.graph)
            if not is_visible or stored_table(head) is stored or not _is_copy(head, table):
                continue
            head.node.metadata_props[OWN_WEIGHT] = str((stored_table(head) or operand(head.node, 1)).name)
            if head.output_axis != 0:
                stored = editor.add(head.node, "Transpose", stored, perm=[1, 0])
            head.node.replace_input_with(1, stored)
            is_changed = True
            break
    return is_changed


def is_head(product: Operator) -> bool:
    """Whether its results leave the model, or its branch, as scores."""
    if type(product) is not Operator or not product.is_matrix:
        return False
    values = [product.result]
    for _ in range(_MAX_STEPS_TO_OUTPUT):
        if any(value.is_graph_output() for value in values):
            return True
        readers = [use.node for value in values for use in value.uses()]
        values = [reader.outputs[0] for reader in readers if standard_type(reader) in _KEEPS_THE_ORDER]
    return False


def scores_a_vocabulary(product: Operator) -> bool:
    return is_head(product) and product.channels[1] >= _MIN_VOCABULARY


def replace_lookup(editor: Editor, table: Operator, rows: Callable[[], ir.Value]) -> None:
    """`rows` gives float32, whatever the type of the model."""

    def in_own_type() -> ir.Value:
        if table.weight.dtype == ir.DataType.FLOAT:
            return rows()
        return editor.add(table.node, "Cast", rows(), to=table.weight.dtype)

    editor.replace(table.result, in_own_type)


def _is_copy(head: Operator, table: Operator) -> bool:
    if head.channels[::-1] != table.weight.shape or head.weight.dtype != table.weight.dtype:
        return False
    # A weight file that is missing is reported where the weights are needed.
    with suppress(OSError):
        weight = head.weight.read()
        rows = weight if head.output_axis == 0 else weight.T
        stored = table.weight.read()
        return np.array_equal(rows[0], stored[0]) and np.array_equal(rows, stored)
    return False


def _behind_identities(value: ir.Value) -> ir.Value:
    source = value.producer()
    while source and standard_type(source) == "Identity":
        value = operand(source, 0)
        source = value.producer()
    return value
