"""What the parent knows of the samples. The tensors stay in a folder that only workers open."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tuner.core.tensors import Profile, Shape
from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.held_out import HeldOut
from tuner.data.accuracy.layout import Head, Layout

DEFAULT_ROUTE = "default-route"
_ONE_HELD_OUT_IN = 4


@dataclass(frozen=True)
class Sample:
    """One set of inputs."""

    shapes: str
    """As --shapes would take them, to show to the user."""
    held_out: bool = False
    """Kept out of calibration and of what the search is told."""
    generated: bool = False
    """Drawn at random, or cut to the timed shape from one of the user's samples."""
    input_shapes: dict[str, Shape] = field(default_factory=dict)
    """Of the dynamic inputs. For a shape input, its values."""
    is_repeat: bool = False
    """It has an earlier sample's inputs, or a cut of them. Only a plan with `held_out` says so."""
    cut_from: int | None = None
    """For a generated sample, the user's that it was made from."""

    @property
    def is_tested(self) -> bool:
        """Whether it counts towards a bound."""
        return self.held_out and not self.is_repeat


@dataclass(frozen=True)
class Batch:
    """Samples that are also run together, as a server would run several requests."""

    samples: tuple[int, ...]
    """They have the same shapes, and each is compared with its own references."""
    fillers: tuple[int, ...] = ()
    """Samples of other shapes, cut or repeated to fit. Their outputs are not judged."""


@dataclass(frozen=True)
class Batches:
    """How to check that one request does not change another's answer."""

    batches: tuple[Batch, ...] = ()
    input_axes: dict[str, int] = field(default_factory=dict)
    """The batch axis of each input that has one."""
    output_axes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Feedback:
    """The outputs that are fed back, each by the input that takes it."""

    states: dict[str, str] = field(default_factory=dict)
    """These keep their shape, and each sample is judged after `steps` steps."""
    steps: int = 1
    samples: int = 0
    """So many samples give the other inputs of those steps."""
    caches: dict[str, str] = field(default_factory=dict)
    continues: dict[int, int] = field(default_factory=dict)
    """For each sample whose caches start with an earlier one's outputs, that one."""

    def before(self, sample: int) -> Iterator[int]:
        """The samples that lead to this one, the latest first."""
        while sample in self.continues:
            sample = self.continues[sample]
            yield sample


@dataclass(frozen=True)
class SamplePlan:
    """The samples, and what each is for."""

    samples: tuple[Sample, ...]
    timed: int
    """The most typical sample of the mix."""
    profiles: tuple[Profile, ...]
    """Empty for a static model."""
    generated: bool
    reference: str
    """files, onnxruntime, numpy or default-route. Several are joined by ' + '."""
    notes: tuple[str, ...] = ()
    notes_on_default: tuple[str, ...] = ()
    """Those of `notes` that hold only where there is a default route to check."""
    mix: tuple[tuple[int, float], ...] = ()
    """The samples to time, `timed` first, with weights that sum to 1."""
    random_nodes: tuple[str, ...] = ()
    """To pass to `fix_noise`. Empty where no output that is judged depends on noise."""
    layout: Layout = field(default_factory=Layout)
    """What each output is."""
    heads: dict[str, Head] | None = None
    """Only where a reference was not at hand. The layout is then a guess, and is learnt again from the first run."""
    labelled: tuple[str, ...] = ()
    batches: Batches = field(default_factory=Batches)
    feedback: Feedback = field(default_factory=Feedback)
    checks_batches: bool = False
    """Set for one engine, if it shares a scale across a batch."""
    held_out: HeldOut | None = None
    """None where routes are judged on the samples alone."""
    only: tuple[int, ...] = ()
    """Set for one check, to run just these samples."""
    stops_at: Gate | None = None
    """Set for one check, which may then stop once the engine cannot pass this."""

    @property
    def to_check(self) -> list[int]:
        """Those that the search may learn from come first, so that a check which stops early has still told it all."""
        return sorted(self.only or range(len(self.samples)), key=lambda index: self.samples[index].held_out)

    @property
    def is_random(self) -> bool:
        """The references then have fixed noise, and so must an engine that is checked against them."""
        return bool(self.random_nodes)


def held_out_samples(candidates: list[int], timed: int) -> set[int]:
    """Where there is no bound: the last quarter of the user's samples, but never the most typical one."""
    count = len(candidates) // _ONE_HELD_OUT_IN
    last_first = [index for index in reversed(candidates) if index != timed]
    return set(last_first[:count])
