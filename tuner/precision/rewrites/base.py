"""What every rewrite declares and does."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import ClassVar

import onnx_ir as ir

from routes.knobs import Knob
from tuner.backends.precision import Scheme
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.region import CALIBRATION
from tuner.precision.speed import Speed

_UNREACHED = "no sample reaches them"


@dataclass(frozen=True)
class Rewrite(ABC):
    """One way to compute in `element`, for back ends that run it under `scheme`.

    A subclass says which operators it `takes`, what calibration must `watch` for it, its `objections` once that has
    been measured, and how to `apply` it. An entry in `FORMATS` then offers it wherever a back end runs it.
    """

    element: ir.DataType
    opset: int
    """The first that has what it writes."""
    speed: Speed = field(default=Speed(), kw_only=True)
    has_wide_sums: bool = field(default=False, kw_only=True)
    """As in `PrecisionTraits`, from which `supported_formats` takes it."""
    scheme: ClassVar[Scheme]
    kind: ClassVar[type[Operator]] = Operator
    """It is offered operators of just this class."""
    clips: ClassVar[bool] = False
    """Whether it needs calibrated ranges. Every other rewrite must work with nothing measured."""

    @abstractmethod
    def takes(self, operator: Operator) -> bool:
        """Whether it can convert this operator, which is of the class `kind`."""

    def accepts(self, operator: Operator) -> bool:
        """As `takes`, for an operator of any class."""
        return type(operator) is self.kind and self.takes(operator)

    def bits_read(self, operator: Operator) -> float:
        """For each weight on each run, with its share of the scales."""
        return self.element.bitwidth

    def bits_stored(self, operator: Operator) -> float:
        """For each weight, in the file."""
        return self.bits_read(operator)

    def watch(self, network: Network, calibration: Calibration) -> None:  # noqa: B027
        """Ask for the measurements that `apply` needs, whichever operators it will be given."""

    def knobs(self, network: Network) -> list[Knob]:
        """Those beside the regions that change what it writes."""
        return [CALIBRATION] if self.clips else []

    def performer(self, network: Network, operator: Operator) -> "Rewrite":
        """The rewrite whose speed and size this operator really gets, in view of what was measured."""
        return self

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        """Why some of these must stay as they are, in view of what was measured."""
        return {}

    @abstractmethod
    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        """Convert these heavy operators, and the light ones that go with them.

        Every original tensor must keep its name and its type, and the nodes in `network.angle_nodes` stay as they are.
        """

    def operators(self, network: Network) -> dict[ir.Node, Operator]:
        """All those in the network that it can convert."""
        return {node: operator for node, operator in network.all_operators.items() if self.accepts(operator)}


def unexercised(network: Network, *values: ir.Value) -> str | None:
    """The objection to quantising tensors whose range the samples do not show."""
    for found in map(network.measured, values):
        if found.unexercised and found.size:
            return f"the tensor {found.unexercised!r} is all zero in calibration"
        if found.unexercised:
            return _UNREACHED
    return None


def unseen_inputs(network: Network, nodes: Iterable[ir.Node]) -> dict[ir.Node, str]:
    """Why, for each of these heavy nodes that the samples give nothing to compute on."""
    reasons = {}
    for node in nodes:
        operator = network.all_operators[node]
        reason = unexercised(network, operator.data)
        # A branch that is never taken may read a tensor from outside, which does have a range.
        if operator.is_nested and unexercised(network, operator.result) == _UNREACHED:
            reason = _UNREACHED
        if reason:
            reasons[node] = reason
    return reasons
