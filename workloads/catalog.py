"""The bundled workloads by name. NumPy and ONNX load only once one is asked for."""

from importlib import import_module

from workloads.errors import WorkloadError
from workloads.protocol import Workload

_HOMES = {
    "knapsack": ("workloads.knapsack.problem", "KNAPSACK"),
    "graph-attention": ("workloads.graph.problem", "ATTENTION"),
    "graph-conv": ("workloads.graph.problem", "CONVOLUTION"),
    "transport": ("workloads.transport.problem", "TRANSPORT"),
}
NAMES = tuple(_HOMES)


def get(name: str) -> Workload:
    if name not in _HOMES:
        raise WorkloadError(f"There is no workload {name!r}. Choose one of: {', '.join(NAMES)}.")
    module, attribute = _HOMES[name]
    workload: Workload = getattr(import_module(module), attribute)
    return workload
