"""What every rewrite declares and does."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator


@dataclass(frozen=True)
class Rewrite(ABC):
    """One way to compute in `element`, for back ends that run it under `scheme`."""

    element: ir.DataType
    opset: int
    """The first that has what it writes."""
    scheme: ClassVar[Scheme]
    is_calibrated: ClassVar[bool] = False

    def takes(self, operator: Operator) -> bool:
        # Tensors inside a loop or branch cannot be calibrated.
        return not operator.is_nested

    def watch(self, network: Network, calibration: Calibration) -> None:  # noqa: B027
        """Ask for the measurements that `apply` needs, whichever operators it will be given."""

    @abstractmethod
    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        """Convert these heavy operators, and the light ones that go with them."""

    def operators(self, network: Network) -> dict[ir.Node, Operator]:
        return {node: operator for node, operator in network.operators.items() if self.takes(operator)}
