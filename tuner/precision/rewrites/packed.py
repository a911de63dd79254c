"""Rows of weights in blocks, laid out as `MatMulNBits` takes them: symmetric, with a scale for each block."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.evened import Rounded

_SCALE_BITS = 32
_BLOCKS = (32, 64, 128)


def pack(rows: Array, bits: int, block: int) -> Rounded:
    zero = 1 << (bits - 1)
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % block)])
    blocks = padded.reshape(len(rows), -1, block)
    # There is one step more below zero than above, so the sign of the scale puts each block's peak there.
    lows = blocks.min(2)
    highs = blocks.max(2)
    scales = np.where(highs > -lows, highs, lows) / np.float32(-zero)
    with np.errstate(invalid="ignore"):
        steps = np.rint(blocks / np.where(scales == 0, 1, scales)[..., None])
        values = (steps.clip(-zero, zero - 1) + zero).astype(np.uint8)
    if bits == 4:
        # Two to a byte, with the first in the low half.
        values = values[..., ::2] | (values[..., 1::2] << 4)
    return Rounded(values, scales)


def join(slices: Sequence[Rounded]) -> Rounded:
    values, scales = zip(*slices, strict=True)
    return Rounded(np.concatenate(values), np.concatenate(scales))


def bits_per_weight(width: int, bits: int, block: int) -> float:
    """With the scales, and with the zeros that fill a row's last block."""
    blocks = -(-width // block)
    return blocks * (block * bits + _SCALE_BITS) / width


def smallest_block(width: int, bits: int, longest: int) -> int:
    """The one that takes fewest bytes."""
    allowed = [block for block in _BLOCKS if block <= longest]
    return min(allowed, key=partial(bits_per_weight, width, bits))


def looked_up(network: Network, table: Operator, packed: Rounded, bits: int) -> ir.Value:
    """The rows that the table is read at, in float32. No other row is ever unpacked."""
    add = partial(network.add, table.node)
    number = partial(network.constant, dtype=np.float32)
    integers = partial(network.constant, dtype=np.int64)
    _, blocks, block_bytes = packed.values.shape
    block = block_bytes * 8 // bits
    width = table.channels[1]

    def shaped(value: ir.Value, *sizes: int) -> ir.Value:
        """As the indices are, and then with these sizes."""
        return add("Reshape", value, add("Concat", add("Shape", table.data), integers(sizes), axis=0))

    values = add("Cast", add("Gather", network.constant(packed.values), table.data), to=ir.DataType.FLOAT)
    if bits == 4:
        pairs = shaped(values, blocks, block_bytes, 1)
        high = add("Floor", add("Div", pairs, number(16)))
        low = add("Sub", pairs, add("Mul", high, number(16)))
        values = shaped(add("Concat", low, high, axis=-1), blocks, block)
    steps = add("Sub", values, number(1 << (bits - 1)))
    scales = shaped(add("Gather", network.constant(packed.scales), table.data), blocks, 1)
    rows = shaped(add("Mul", steps, scales), blocks * block)
    if blocks * block == width:
        return rows
    return add("Slice", rows, integers([0]), integers([width]), integers([-1]))
