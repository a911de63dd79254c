"""What the tuner needs from a workload, and what a solver needs from a back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from routes.knobs import Knob, Knobs
from workloads.errors import WorkloadError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnx import ModelProto

PREFIX = "-workload:"
DEFAULT_SIZE = "medium"

Array: TypeAlias = "NDArray[Any]"
Tensors: TypeAlias = "dict[str, NDArray[Any]]"
Runner: TypeAlias = Callable[[Tensors], Tensors]
RunnerFactory: TypeAlias = Callable[["ModelProto"], Runner]


class Problem(Protocol):
    """One instance. All its formulations have the same inputs and outputs, with static shapes."""

    def graph(self, route: Mapping[str, str]) -> ModelProto:
        """The formulation that the route's `-workload:` knobs name, or WorkloadError if it cannot fit."""

    def samples(self) -> list[Tensors]:
        """Inputs like those that the solver passes."""

    def reference(self, inputs: Tensors) -> Tensors:
        """The outputs from NumPy: float64, or int64 where the graph computes in integers."""


@dataclass(frozen=True)
class Workload:
    """A family of problems, and the knobs that choose among their formulations."""

    name: str
    summary: str
    formulations: Sequence[Knob]
    generate: Callable[[str, int], Problem]
    load: Callable[[Path, int], Problem]
    sizes: tuple[str, ...] = ("small", DEFAULT_SIZE, "large")

    def knobs(self) -> Knobs:
        return Knobs(self.formulations)

    def problem(self, size: str | None, data: Path | None, seed: int) -> Problem:
        if seed < 0:
            raise WorkloadError(f"The seed is {seed}. Give one that is 0 or more.")
        if data is not None:
            if size is not None:
                raise WorkloadError("--size picks generated data, and --data reads your own. Give only one of them.")
            return self.load(data, seed)
        if size is not None and size not in self.sizes:
            raise WorkloadError(f"{self.name} has no size {size!r}. Choose one of: {', '.join(self.sizes)}.")
        return self.generate(size or DEFAULT_SIZE, seed)


def formulation_knob(name: str, values: str, default: str, help: str) -> Knob:
    """A `-workload:` knob, its values written as in an expression: `a|b`."""
    return Knob(PREFIX + name, tuple(values.split("|")), default, help)


def chosen(knob: Knob, route: Mapping[str, str]) -> str:
    value = route.get(knob.name, knob.default)
    if value not in knob.values:
        raise WorkloadError(f"{knob.name} cannot be {value!r}. Choose one of: {', '.join(knob.values)}.")
    return value
