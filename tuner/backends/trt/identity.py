"""When two builds are the same engine. TensorRT's plans are never equal byte for byte, even then."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tuner.backends.options import BackendOptions
from tuner.backends.protocol import Built
from tuner.backends.trt import inspector
from tuner.backends.trt.library import Library
from tuner.backends.trt.loading import LoadedPlan
from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.plain import to_json
from tuner.core.tensors import Profile
from tuner.graph.model import model_files


@dataclass(frozen=True)
class Kernels:
    """What an engine runs."""

    layers: list[inspector.Description]
    scratch_bytes: int
    aux_streams: int
    plan_bytes: int | None
    """Only where kernels are generated: their names may not cover how they were compiled."""


def identify(
    library: Library, settings: BackendOptions, path: Path, model: Path, profiles: Sequence[Profile], flags: int
) -> Built:
    """`flags` are the builder's. Where the inspector cannot vouch for an engine, only its own bytes can."""
    # RTX chooses its kernels only when it loads a plan.
    kernels = None if library.edition.is_rtx or settings.skip_inference else kernels_of(library, settings, path)
    if kernels is None:
        return Built(path, sha256(path))
    # The inspector says nothing of the weights.
    identity = digest([kernels, list(map(sha256, model_files(model))), profiles, flags, library.trt.__version__])
    # A knob can change an accumulator's type under the same kernel's name, and in a plan of the same size.
    return Built(path, identity, may_hide_code=True)


def kernels_of(library: Library, settings: BackendOptions, path: Path) -> Kernels | None:
    """None where the engine does not say."""
    with closing(LoadedPlan(library, settings)) as plan:
        try:
            plan.deserialise(path)
        except TunerError:
            return None
        layers = inspector.describe_layers(library.trt, plan.engine)
        scratch_bytes, aux_streams = plan.engine.device_memory_size_v2, plan.engine.num_aux_streams
    unnamed = inspector.kernels(layers)
    plan_bytes = path.stat().st_size if inspector.generated_kernels(layers) else None
    return Kernels(unnamed, scratch_bytes, aux_streams, plan_bytes) if unnamed else None


def digest(value: object) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()
