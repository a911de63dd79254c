"""What samples and accuracy rules read of the settings."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProfileText:
    """One profile's shape flags, as given."""

    min: str | None = None
    opt: str | None = None
    max: str | None = None


@dataclass(frozen=True)
class TensorFile:
    """A path in --loadInputs, --loadRefOutputs or --loadLabels."""

    name: str | None
    """None where the path was given bare: a folder, a file of named tensors, or the model's only tensor."""
    path: Path


@dataclass(frozen=True)
class OutputRule:
    """One output's own accuracy settings. None means the sweep's."""

    name: str
    """It may hold `*`."""
    algorithm: str | None = None
    threshold: float | None = None
    ignore: bool = False


@dataclass(frozen=True)
class FunctionName:
    """Where --accuracyFunction is to be found."""

    function: str
    module: str | None = None
    """An importable module, where it is not a file of the user's."""
    file: Path | None = None


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Which samples to use, and how to judge the outputs."""

    backend: str
    seed: int
    skip_inference: bool
    dry_run: bool
    tune_precision: bool
    shapes: str | None
    min_shapes: str | None
    opt_shapes: str | None
    max_shapes: str | None
    profiles: tuple[ProfileText, ...]
    use_profile: int
    load_inputs: tuple[tuple[TensorFile, ...], ...]
    load_ref_outputs: tuple[tuple[TensorFile, ...], ...]
    load_labels: tuple[tuple[TensorFile, ...], ...]
    accuracy_algorithm: str | None
    accuracy_threshold: float | None
    accuracy_over: str | None
    accuracy_mask: str | None
    atol: float | None
    rtol: float | None
    accuracy_function: FunctionName | None
    outputs: tuple[OutputRule, ...]

    @property
    def all_profiles(self) -> tuple[ProfileText, ...]:
        """At least one profile, whose bounds may all be missing."""
        return self.profiles or (ProfileText(self.min_shapes, self.opt_shapes, self.max_shapes),)
