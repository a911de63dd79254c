"""The transport gradient as something to tune, at points like those that the solver passes."""

from collections.abc import Mapping

import numpy as np
import onnx

from workloads.protocol import Tensors, Workload
from workloads.transport.dual import Dual, exact_sums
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
        return sums_graph(rows, columns, route)

    def samples(self) -> list[Tensors]:
        """A short and a long step away from the point that one Sinkhorn sweep reaches."""
        dual = Dual(self.instance, exact_sums)
        dual.fold(dual.sinkhorn_step(dual.start(), 1).x)
        random = np.random.default_rng(self._seed)
        steps = (step * random.standard_normal([dual.rows + dual.columns], np.float32) for step in _SAMPLE_STEPS)
        return [{"cost": dual.folded, "alpha": x[: dual.rows], "beta": x[dual.rows :]} for x in steps]

    def reference(self, inputs: Tensors) -> Tensors:
        return exact_sums(inputs)


TRANSPORT = Workload(
    name="transport",
    summary="The gradient of entropic optimal transport: a memory-bound reduction",
    formulations=KNOBS,
    generate=lambda size, seed: TransportProblem(line_densities(*SIZES[size]), seed),
    load=lambda path, seed: TransportProblem(read(path, None, DEFAULT_ETA).instance, seed),
)
