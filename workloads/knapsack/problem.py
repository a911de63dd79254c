"""The knapsack as something to tune: one step of the solver at the instance's full width."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from workloads.errors import WorkloadError
from workloads.knapsack.batch import BATCH, batch_inputs
from workloads.knapsack.budget import SUFFIX, read_budget
from workloads.knapsack.formulations import KNOBS, step_graph
from workloads.knapsack.instance import Instance, generate, read
from workloads.knapsack.rows import MAX_WIDTH, advance
from workloads.protocol import Tensors, Workload

# Items and capacity.
SIZES = {"small": (200, 2_000), "medium": (2_000, 20_000), "large": (10_000, 50_000)}
_SAMPLES = 3


class KnapsackProblem:
    """The first batches of an instance."""

    def __init__(self, instance: Instance) -> None:
        _, self.instance = instance.reduced()
        if self.instance.capacity == 0:
            raise WorkloadError("No item with a weight and a value fits this knapsack, so there is no row to tune.")
        if self.instance.capacity >= MAX_WIDTH or self.instance.value_type().hasobject:
            raise WorkloadError(
                f"An engine holds a capacity below {MAX_WIDTH:,} units of weight and values that sum below 2^63, so "
                "this knapsack has nothing to tune. Round its numbers; `tuner workload solve` takes it as it is."
            )

    def graph(self, route: Mapping[str, str]) -> onnx.ModelProto:
        return step_graph(self.instance.capacity + 1, self.instance.value_type(), route)

    def samples(self) -> list[Tensors]:
        weights, values = np.array(self.instance.weights), np.array(self.instance.values)
        row = np.zeros(self.instance.capacity + 1, self.instance.value_type())
        samples = []
        for start in range(0, len(weights), BATCH)[:_SAMPLES]:
            samples.append(batch_inputs(row, weights[start : start + BATCH], values[start : start + BATCH]))
            row = self.reference(samples[-1])["next_row"].astype(row.dtype)
        return samples

    def reference(self, inputs: Tensors) -> Tensors:
        row = inputs["row"].astype(np.int64)
        for weight, value in zip(inputs["weights"].tolist(), inputs["values"].tolist(), strict=True):
            advance(row, weight, value)
        return {"next_row": row}


def _generate(size: str, seed: int) -> KnapsackProblem:
    return KnapsackProblem(generate(*SIZES[size], seed))


def _load(path: Path, seed: int) -> KnapsackProblem:
    return KnapsackProblem(read_budget(path).instance() if path.suffix.lower() == SUFFIX else read(path))


KNAPSACK = Workload("knapsack", "0/1 knapsack by dynamic programming: a sequential loop", KNOBS, _generate, _load)
