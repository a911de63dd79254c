"""The transport gradient as something to tune, at points like those that the solver passes."""

from collections.abc import Mapping

import numpy as np
import onnx

from workloads.protocol import Tensors, Workload
from workloads.transport.dual import Dual, floored_exp, kernel_of
from workloads.transport.formulations import KNOBS, sums_graph
from workloads.transport.instance import DEFAULT_ETA, Instance, line_densities, read

SIZES = {"small": (200, 150), "medium": (1_600, 1_200), "large": (6_400, 4_800)}
_SAMPLE_STEPS = (0.01, 1.0)


class TransportProblem:
    """The sums of one instance."""

    def __init__(self, instance: Instance, seed: int) -> None:
        self.instance, self._seed = instance, seed

    def graph(self, route: Mapping[str, str]) -> onnx.ModelProto:
        rows, columns = self.instance.cost.shape
        return sums_graph(rows, columns, route, both_matrices=True)

    def samples(self) -> list[Tensors]:
        """A short and a long step away from the point that one Sinkhorn sweep reaches."""
        dual = Dual(self.instance, self.reference, "cost")
        dual.fold(dual.sinkhorn_step(dual.start(self.instance.eta, np.zeros(dual.columns)), 1).x)
        matrices = {"cost": dual.matrix, "kernel": kernel_of(dual.matrix)}
        random = np.random.default_rng(self._seed)
        steps = (step * random.standard_normal([dual.rows + dual.columns], np.float32) for step in _SAMPLE_STEPS)
        return [{**matrices, "alpha": x[: dual.rows], "beta": x[dual.rows :]} for x in steps]

    def reference(self, inputs: Tensors) -> Tensors:
        plan = floored_exp(inputs["beta"].astype(np.float64) - inputs["cost"] + inputs["alpha"][:, None])
        return {"row_sums": plan.sum(1), "column_sums": plan.sum(0)}


TRANSPORT = Workload(
    name="transport",
    summary="The gradient of entropic optimal transport: a memory-bound reduction",
    formulations=KNOBS,
    generate=lambda size, seed: TransportProblem(line_densities(*SIZES[size]), seed),
    load=lambda path, seed: TransportProblem(read(path, None, DEFAULT_ETA).instance, seed),
)
