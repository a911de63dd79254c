"""Building one route's engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from routes import Knobs
from tuner.backends.families import BUILDER, PRECISION, native_route
from tuner.backends.options import BackendOptions
from tuner.backends.protocol import Built
from tuner.backends.trt import knobs, route_proof
from tuner.backends.trt.cache_sharing import SweepCache, sharing_folder
from tuner.backends.trt.compiling import compile_plan
from tuner.backends.trt.configuration import check_release, configure, mark_network
from tuner.backends.trt.gpu import Gpu
from tuner.backends.trt.identity import digest, identify
from tuner.backends.trt.library import Library
from tuner.backends.trt.network import parse
from tuner.backends.trt.timing_cache import SharedTimingCache
from tuner.core.errors import BuildError, TunerError
from tuner.core.tensors import Profile


def build_engine(
    library: Library,
    gpu: Gpu | None,
    settings: BackendOptions,
    model: Path,
    route: Mapping[str, str],
    profiles: Sequence[Profile],
    path: Path,
) -> Built:
    if settings.strips_weights and not settings.skip_inference and model != settings.model:
        raise TunerError(
            "An engine without weights is refitted from --onnx, so it cannot come from a -precision: knob or a "
            "workload. Tune without --stripWeights, keep the winner's model with --saveModel, and tune that."
        )
    check_release(library.trt, settings)
    choices = _builder_choices(settings, route)
    parsed = parse(library, settings, model)
    mark_network(library.trt, settings, parsed)
    config = configure(library, settings, parsed, choices, profiles)

    native = Knobs()
    if native_route(route) and not library.edition.is_rtx:
        native = knobs.live_knobs(library)
        if not native:
            raise TunerError(knobs.no_routes_message(library, native_route(route).split()[0]))
    route_proof.check_values(route, native)
    changes = {name: value for name, value in route.items() if name not in native or value != native[name].default}
    # A listed default may not be what the compiler would choose for this GPU and layer if it were left alone.
    sent = route if settings.expression else changes

    cache: SharedTimingCache | SweepCache | None = None
    if settings.timing_cache_file:
        cache = SharedTimingCache(library, config, settings.timing_cache_file)
    elif folder := sharing_folder(library, gpu, settings):
        tensors = [(tensor.name, str(tensor.shape)) for tensor in (*parsed.inputs, *parsed.outputs)]
        folder /= digest([tensors, profiles])[:16]
        cache = SweepCache(config, folder, _settings_key(settings, choices, config), _route_key(settings, changes))

    notes = compile_plan(library, parsed, config, sent, path, route_proof.excused_options(sent, native))
    if cache:
        notes += cache.save()
    return replace(identify(library, settings, path, model, profiles, config.flags), notes=notes)


def _settings_key(settings: BackendOptions, choices: Mapping[str, str], config: Any) -> str:
    """A cache holds the best tactic that was tried, so it would hide a setting that changes which are tried."""
    limits = settings.mem_pool_size, settings.tactic_sources, settings.hardware_compatibility_level
    tried = {name: value for name, value in choices.items() if name != knobs.AUX_STREAMS.name}
    return digest([tried, config.flags, limits])[:16]


def _route_key(settings: BackendOptions, changes: Mapping[str, str]) -> str | None:
    """None for the default. `changes` still holds the defaults of our own knobs."""
    defaults = {name: knob.default for name, knob in knobs.builder_knobs(settings).items()}
    defaults |= {name: "keep" for name in changes if name.startswith(PRECISION)}
    tokens = sorted(f"{name}={value}" for name, value in changes.items() if value != defaults.get(name))
    return digest(tokens)[:16] if tokens else None


def _builder_choices(settings: BackendOptions, route: Mapping[str, str]) -> dict[str, str]:
    known = knobs.builder_knobs(settings)
    given = {name: value for name, value in route.items() if name.startswith(BUILDER)}
    if unknown := given.keys() - known.keys():
        raise BuildError(f"{min(unknown)} is not a knob. See `tuner knobs builder:`.")
    route_proof.check_values(given, known)
    return {name: knob.default for name, knob in known.items()} | given
