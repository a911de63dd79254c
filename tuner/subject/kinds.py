"""The kinds of subject. A new one is a class that follows `protocol.Subject`, and one entry in `KINDS`."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from tuner.data.options import DataOptions


@dataclass(frozen=True)
class SubjectKind:
    """A kind of subject, and what can be known of it without importing it."""

    factory: str
    """The class, as module:name."""
    named_in: Callable[[DataOptions], Path | str | None]
    """The file or the name by which the settings ask for a subject of this kind. None where they do not."""

    @property
    def module(self) -> str:
        return self.factory.partition(":")[0]


KINDS = [
    # An existing engine comes first, as it may be given with the model that it was built from.
    SubjectKind("tuner.subject.existing_engine:ExistingEngine", attrgetter("load_engine")),
    SubjectKind("tuner.subject.recorded.program:RecordedProgram", attrgetter("recording")),
    SubjectKind("tuner.subject.workload:Workload", attrgetter("workload")),
    SubjectKind("tuner.subject.model:Model", attrgetter("model")),
]


def kind_of(settings: DataOptions) -> SubjectKind | None:
    """None where the settings name nothing to tune."""
    for kind in KINDS:
        if kind.named_in(settings):
            return kind
    return None


def subject_name(settings: DataOptions) -> str:
    """What the user calls the subject, such as model.onnx or knapsack. Empty where the settings name none."""
    kind = kind_of(settings)
    if kind is None:
        return ""
    return Path(str(kind.named_in(settings))).name
