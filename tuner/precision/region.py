"""What the parent knows of precision regions. The graphs stay with the workers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from routes.expression import matching_knobs
from routes.knobs import Knob, Knobs
from tuner.backends.families import PRECISION
from tuner.data.accuracy.result import Accuracy

KEEP = "keep"
KEEP_ANSWERS = ("w4_rescored",)
"""The formats that compute the top answer as the float model does."""
CALIBRATION = Knob(
    f"{PRECISION}calibration",
    ("minmax", "percentile", "entropy"),
    "minmax",
    "Where Q/DQ clips: at the samples' extremes, at their 99.99th percentile, or where least information is lost.",
)
ATTENTION = Knob(
    f"{PRECISION}attention_products",
    ("float", "quantised"),
    "float",
    "Whether attention's two products take the int8 or fp8 of the layers around them, where they then stay fused.",
)
WHOLE_MODEL_KNOBS = Knobs([CALIBRATION, ATTENTION])
"""The precision knobs that are not regions."""
_ADDED_NODE = re.compile(r"/tuner\d*/")


@dataclass(frozen=True)
class Region:
    """Heavy operators that one knob converts together."""

    name: str
    """The knob's."""
    nodes: tuple[str, ...]
    """The ONNX names of its heavy nodes. A node with no name of its own has the one that opening the model gave it."""
    formats: tuple[str, ...]
    summary: str
    share: float
    """An estimate: its multiplications as a share of all heavy operators'."""
    signature: str
    """Its operators' kinds, sizes and places in the network, which a new export or new weights leave as they are."""
    is_listed: bool = True
    """Listed regions do not overlap. The others are their parts, and are knobs once named."""
    parts: tuple[str, ...] = ()
    """The regions into which it can be split."""
    losses: dict[str, Accuracy] = field(default_factory=dict)
    """By format, the outputs' losses on a few samples with this region alone converted. Only those measured."""
    measured_with: dict[str, int] = field(default_factory=dict)
    """For the formats whose losses were measured with many regions converted at once, how many."""
    times: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By value, `keep` too: its estimated fixed time, and the time for the rows of the largest sample, in any unit."""
    sizes: dict[str, float] = field(default_factory=dict)
    """By value, `keep` too: the estimated bytes of its weights."""
    alias: str | None = None
    """Its knob's other name, from the shape of its weights."""

    @property
    def knob(self) -> Knob:
        return Knob(self.name, (KEEP, *self.formats), KEEP, self.summary, alias=self.alias)


def with_named(knobs: Knobs, regions: Iterable[Region], names: Iterable[str], idle: Iterable[Knob] = ()) -> Knobs:
    """Add the regions and `idle` knobs that these names hit. A pattern reaches them only where it hits no knob."""
    candidates = [*(region.knob for region in regions), *idle]
    others = Knobs(knob for knob in candidates if knob.name not in knobs)
    unmatched = [name for name in names if not matching_knobs([name], knobs)]
    return knobs + Knobs(others[name] for name in matching_knobs(unmatched, others))


def original_node(name: str) -> str:
    """The node of the user's model whose work a node of a converted model does."""
    return _ADDED_NODE.split(name)[0]


def converts(route: Mapping[str, str]) -> bool:
    """Whether a route gives any region another format."""
    for name, value in route.items():
        if name.startswith(PRECISION) and name != CALIBRATION.name and value != KEEP:
            return True
    return False
