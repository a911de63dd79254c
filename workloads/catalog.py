"""The bundled workloads by name. NumPy and ONNX load only once one is asked for."""

from importlib import import_module

from workloads.errors import WorkloadError
from workloads.protocol import PREFIX, Workload

_HOMES = {
    "knapsack": ("workloads.knapsack.problem", "KNAPSACK"),
    "graph-attention": ("workloads.graph.problem", "ATTENTION"),
    "graph-conv": ("workloads.graph.problem", "CONVOLUTION"),
    "transport": ("workloads.transport.problem", "TRANSPORT"),
}
NAMES = tuple(_HOMES)
# Nothing has been timed on a GPU, so only what saves arithmetic on any device is chosen there.
_BEST_ANYWHERE = {"transport": {"passes": "kernel"}}
_BEST_ON_CPU = {
    **_BEST_ANYWHERE,
    "knapsack": {"shift": "pad", "control": "scan", "unroll": "4"},
    "graph-attention": {"layout": "online", "contract": "matmul"},
    "graph-conv": {"layout": "online"},
}


def get(name: str) -> Workload:
    if name not in _HOMES:
        raise WorkloadError(f"There is no workload {name!r}. Choose one of: {', '.join(NAMES)}.")
    module, attribute = _HOMES[name]
    workload: Workload = getattr(import_module(module), attribute)
    return workload


def best_formulation(name: str, on_cpu: bool) -> dict[str, str]:
    """The knobs that make a whole solve fastest, as far as is known. They are not the defaults of a sweep."""
    return {PREFIX + knob: value for knob, value in (_BEST_ON_CPU if on_cpu else _BEST_ANYWHERE).get(name, {}).items()}
