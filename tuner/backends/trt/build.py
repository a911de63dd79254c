"""Building one route's engine, with the settings that trtexec would use."""

import contextlib
import importlib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from polygraphy.exception import PolygraphyException

from routes import Knobs
from tuner.backends.families import BUILDER, native_route
from tuner.backends.options import BackendOptions
from tuner.backends.protocol import Built
from tuner.backends.trt import knobs, route_proof
from tuner.backends.trt.identity import identify
from tuner.backends.trt.library import Library, Log, one_line
from tuner.backends.trt.network import Parsed, import_polygraphy, parse
from tuner.backends.trt.options import pool_limits, tactic_changes
from tuner.backends.trt.timing_cache import SharedTimingCache
from tuner.core.errors import BuildError, TunerError
from tuner.core.files import write_error
from tuner.core.tensors import Profile

_COMPATIBILITY = {"ampere+": "AMPERE_PLUS", "sameComputeCapability": "SAME_COMPUTE_CAPABILITY"}
# No route is to blame for these, so they stop the sweep.
_BROKEN_INSTALL = {
    "load library: libnvinfer_lean": "--versionCompatible needs `pip install tensorrt-lean`, of TensorRT's version.",
    "load library: libnvinfer_builder_resource": "Install the whole of it: `pip install --force-reinstall tensorrt`.",
}
_RTX_ADVICE = {"status == CUDA_SUCCESS": "This build called CUDA, as one with --refit does. Run it on a GPU."}


def build_engine(
    library: Library,
    settings: BackendOptions,
    model: Path,
    route: Mapping[str, str],
    profiles: Sequence[Profile],
    path: Path,
) -> Built:
    choices = _builder_choices(settings, route)
    parsed = parse(library, settings, model)
    config = _configure(library, settings, parsed, choices)
    for profile in profiles:
        _add_profile(library, parsed, config, profile)
    if native_route(route):
        native = Knobs() if library.edition.is_rtx else knobs.live_knobs(library, config)
        route_proof.check_values(route, native)
        if not settings.expression:
            # A listed default may not be what the compiler would choose for this GPU and layer if left alone.
            route = {
                name: value for name, value in route.items() if name not in native or value != native[name].default
            }
    if has_route := bool(native_route(route)):
        route_proof.set_route(config, route)
        excused = route_proof.excused_options(route, native)
    cache = settings.timing_cache_file and SharedTimingCache(library, config, settings.timing_cache_file)

    with (
        library.logging() as log,
        route_proof.watching_raw_output(log, excused) if has_route else contextlib.nullcontext(),
    ):
        try:
            plan = import_polygraphy(library).engine_bytes_from_network((parsed.builder, parsed.network), config)
        except PolygraphyException:
            raise _build_failure(library, log) from None
    notes = route_proof.judge(log) if has_route else ()
    try:
        path.write_bytes(plan)
    except OSError as error:
        raise write_error(path, error) from None
    if cache:
        cache.save()
        notes += tuple(cache.notes)
    return Built(path, identify(library, settings, path, model, profiles, config.flags), notes)


def _build_failure(library: Library, log: Log) -> TunerError:
    message = f"{library.edition.title} built no engine: {log.reason}."
    if repair := log.advice(_BROKEN_INSTALL):
        return TunerError(message + repair)
    return BuildError(message + log.advice(_RTX_ADVICE if library.edition.is_rtx else {}))


def _builder_choices(settings: BackendOptions, route: Mapping[str, str]) -> dict[str, str]:
    known = knobs.builder_knobs(settings)
    given = {name: value for name, value in route.items() if name.startswith(BUILDER)}
    if unknown := given.keys() - known.keys():
        raise BuildError(f"{min(unknown)} is not a knob. See `tuner knobs builder:`.")
    route_proof.check_values(given, known)
    return {name: knob.default for name, knob in known.items()} | given


def _configure(library: Library, settings: BackendOptions, parsed: Parsed, choices: Mapping[str, str]) -> Any:
    trt = library.trt
    streams = choices[knobs.AUX_STREAMS.name]
    compatibility = _COMPATIBILITY.get(settings.hardware_compatibility_level or "")
    with warnings.catch_warnings():
        # Polygraphy always makes a timing cache, which RTX has deprecated.
        warnings.simplefilter("ignore", DeprecationWarning)
        # It gets no network, because it would guess missing shapes and read tensor names as wildcards.
        config = import_polygraphy(library).create_config(
            parsed.builder,
            None,
            tf32=choices[knobs.TF32.name] == "on",
            sparse_weights=choices[knobs.SPARSITY.name] == "enable",
            builder_optimization_level=int(choices[knobs.LEVEL.name]),
            max_aux_streams=None if streams == "auto" else int(streams),
            tiling_optimization_level=trt.TilingOptimizationLevel(int(choices[knobs.TILING.name])),
            hardware_compatibility_level=compatibility and getattr(trt.HardwareCompatibilityLevel, compatibility),
            version_compatible=settings.version_compatible,
            refittable=settings.refit,
            profiling_verbosity=trt.ProfilingVerbosity.DETAILED,
        )
    with library.logging() as log:
        config.max_num_tactics = int(choices[knobs.MAX_TACTICS.name])
        config.avg_timing_iterations = int(choices[knobs.AVG_TIMING.name])
        for pool, limit in pool_limits(settings.mem_pool_size).items():
            config.set_memory_pool_limit(getattr(trt.MemoryPoolType, pool), limit)
        for name, is_wanted in tactic_changes(settings.tactic_sources).items():
            sources, bit = config.get_tactic_sources(), 1 << int(getattr(trt.TacticSource, name))
            config.set_tactic_sources(sources | bit if is_wanted else sources & ~bit)
    if log.errors:
        raise BuildError(f"{library.edition.title} refused a builder setting: {log.reason}.")
    plugins = [str(path) for path in settings.plugins_to_serialize]
    if settings.version_compatible:
        with contextlib.suppress(ImportError):
            # The builder opens the lean runtime by name, which finds pip's copy only once it is loaded.
            importlib.import_module("tensorrt_lean_libs")
        plugins += parsed.parser.get_used_vc_plugin_libraries()
    if plugins:
        config.plugins_to_serialize = list(dict.fromkeys(plugins))
    return config


def _add_profile(library: Library, parsed: Parsed, config: Any, bounds: Profile) -> None:
    network = parsed.network
    inputs = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}
    if unknown := bounds.keys() - inputs.keys():
        raise BuildError(f"A profile names {min(unknown)!r}, but the inputs are {', '.join(inputs)}.")
    profile = parsed.builder.create_optimization_profile()
    with library.logging() as log:
        for name, span in bounds.items():
            set_bounds = profile.set_shape_input if inputs[name].is_shape_tensor else profile.set_shape
            try:
                set_bounds(name, span.min, span.opt, span.max)
            except (RuntimeError, ValueError) as error:
                raise BuildError(f"The profile of {name!r} is not valid: {one_line(error)}.") from None
        if config.add_optimization_profile(profile) < 0:
            raise BuildError(f"A profile is not valid: {log.reason}.")
