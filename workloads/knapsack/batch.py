"""The items that an engine takes in one run."""

import numpy as np

from workloads.protocol import Array, Tensors

BATCH = 64


def batch_inputs(row: Array, weights: Array, values: Array) -> Tensors:
    """Engine inputs for up to BATCH items, filled up with items that change nothing."""
    inputs: Tensors = {"row": row, "weights": np.zeros(BATCH, np.int32), "values": np.zeros(BATCH, row.dtype)}
    inputs["weights"][: len(weights)] = np.minimum(weights, len(row))
    inputs["values"][: len(values)] = values
    return inputs
