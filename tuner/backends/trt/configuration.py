"""Applying flags, `-builder:` knobs and profiles to a network and a builder config, as trtexec would."""

import contextlib
import importlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.backends.trt import knobs, options, releases
from tuner.backends.trt.library import Library, one_line
from tuner.backends.trt.network import Parsed, import_polygraphy, unknown_rank_error
from tuner.backends.trt.precision import set_target
from tuner.core.errors import BuildError, TunerError, suggestion
from tuner.core.tensors import Profile

COMPATIBILITY_LEVELS = {"ampere+": "AMPERE_PLUS", "sameComputeCapability": "SAME_COMPUTE_CAPABILITY"}
PLATFORMS = {"SameAsBuild": "SAME_AS_BUILD", "WindowsAMD64": "WINDOWS_AMD64"}
BUILDER_FLAGS = {
    "version_compatible": ("VERSION_COMPATIBLE",),
    "exclude_lean_runtime": ("EXCLUDE_LEAN_RUNTIME",),
    "refit": ("REFIT",),
    "strip_weights": ("STRIP_PLAN",),
    "strip_all_weights": ("STRIP_PLAN", "REFIT"),
    "allow_weight_streaming": ("WEIGHT_STREAMING",),
    "direct_io": ("DIRECT_IO",),
    "distributive_independence": ("DISTRIBUTIVE_INDEPENDENCE",),
    "monitor_memory": ("MONITOR_MEMORY",),
    "no_builder_cache": ("DISABLE_TIMING_CACHE",),
    "no_compilation_cache": ("DISABLE_COMPILATION_CACHE",),
    "error_on_timing_cache_miss": ("ERROR_ON_TIMING_CACHE_MISS",),
}
"""The members of BuilderFlag that each switch sets."""


def configure(
    library: Library, settings: BackendOptions, parsed: Parsed, choices: Mapping[str, str], profiles: Sequence[Profile]
) -> Any:
    """The builder config. `choices` has a value for every `-builder:` knob."""
    trt = library.trt
    streams = choices[knobs.AUX_STREAMS.name]
    compatibility = COMPATIBILITY_LEVELS.get(settings.hardware_compatibility_level or "")
    tiling = None
    if choices[knobs.TILING.name] != knobs.TILING.default:
        releases.require(trt, releases.TILING, knobs.TILING.name)
        tiling = trt.TilingOptimizationLevel(int(choices[knobs.TILING.name]))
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
            tiling_optimization_level=tiling,
            hardware_compatibility_level=compatibility and getattr(trt.HardwareCompatibilityLevel, compatibility),
            # Only a detailed plan tells the inspector its kernels.
            profiling_verbosity=getattr(trt.ProfilingVerbosity, (settings.profiling_verbosity or "detailed").upper()),
        )
    with library.logging() as log:
        if choices[knobs.MAX_TACTICS.name] != knobs.MAX_TACTICS.default:
            releases.require(trt, releases.MAX_TACTICS, knobs.MAX_TACTICS.name)
            config.max_num_tactics = int(choices[knobs.MAX_TACTICS.name])
        config.avg_timing_iterations = int(choices[knobs.AVG_TIMING.name])
        _apply_flags(trt, settings, config)
        set_target(trt, config, settings)
    if log.errors:
        raise BuildError(f"{library.edition.title} refused a builder setting: {log.reason}.")
    _store_plugins(settings, parsed, config)
    for profile in profiles:
        _add_profile(library, parsed, config, profile)
    return config


def check_release(trt: Any, settings: BackendOptions) -> None:
    """Refuse the flags that this release of TensorRT does not have."""
    needs = {}
    if settings.max_tactics is not None:
        needs[releases.MAX_TACTICS] = "--maxTactics"
    if settings.tiling_optimization_level:
        needs[releases.TILING] = "--tilingOptimizationLevel"
    if settings.l2_limit_for_tiling is not None:
        needs["IBuilderConfig.l2_limit_for_tiling"] = "--l2LimitForTiling"
    if settings.distributive_independence:
        needs["BuilderFlag.DISTRIBUTIVE_INDEPENDENCE"] = "--distributiveIndependence"
    if settings.monitor_memory:
        needs["BuilderFlag.MONITOR_MEMORY"] = "--monitorMemory"
    if settings.mark_unfused_tensors_as_debug_tensors:
        needs["INetworkDefinition.mark_unfused_tensors_as_debug_tensors"] = "--markUnfusedTensorsAsDebugTensors"
    if settings.decomposable_attentions:
        needs["IAttentionInputLayer"] = "--decomposableAttentions"
    if settings.enable_plugin_override:
        needs["OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE"] = "--enablePluginOverride"
    level = settings.hardware_compatibility_level
    if level in COMPATIBILITY_LEVELS:
        needs[f"HardwareCompatibilityLevel.{COMPATIBILITY_LEVELS[level]}"] = f"--hardwareCompatibilityLevel={level}"
    for name in options.tactic_changes(settings.tactic_sources):
        needs[f"TacticSource.{name}"] = f"{name} in --tacticSources"
    for name in options.preview_changes(settings.preview):
        needs[f"PreviewFeature.{name}"] = f"--preview={settings.preview}"
    for name, flag in needs.items():
        releases.require(trt, name, flag)


def _apply_flags(trt: Any, settings: BackendOptions, config: Any) -> None:
    for switch, names in BUILDER_FLAGS.items():
        for name in names if getattr(settings, switch) else ():
            config.set_flag(getattr(trt.BuilderFlag, name))
    for pool, limit in options.pool_limits(settings.mem_pool_size).items():
        config.set_memory_pool_limit(getattr(trt.MemoryPoolType, pool), limit)
    for name, is_wanted in options.tactic_changes(settings.tactic_sources).items():
        sources, bit = config.get_tactic_sources(), 1 << int(getattr(trt.TacticSource, name))
        config.set_tactic_sources(sources | bit if is_wanted else sources & ~bit)
    for name, is_wanted in options.preview_changes(settings.preview).items():
        config.set_preview_feature(getattr(trt.PreviewFeature, name), is_wanted)
    if settings.l2_limit_for_tiling is not None:
        config.l2_limit_for_tiling = settings.l2_limit_for_tiling
    if settings.runtime_platform:
        config.runtime_platform = getattr(trt.RuntimePlatform, PLATFORMS[settings.runtime_platform])


def _store_plugins(settings: BackendOptions, parsed: Parsed, config: Any) -> None:
    plugins = [str(path) for path in settings.plugins_to_serialize]
    if settings.version_compatible:
        with contextlib.suppress(ImportError):
            # The builder opens the lean runtime by name, which finds pip's copy only once it is loaded.
            importlib.import_module("tensorrt_lean_libs")
        if not settings.ignore_parsed_plugin_libs:
            plugins += parsed.parser.get_used_vc_plugin_libraries()
    if plugins:
        config.plugins_to_serialize = list(dict.fromkeys(plugins))


def _add_profile(library: Library, parsed: Parsed, config: Any, bounds: Profile) -> None:
    inputs = {tensor.name: tensor for tensor in parsed.inputs}
    if unknown := bounds.keys() - inputs.keys():
        raise BuildError(f"A profile names {min(unknown)!r}, but the inputs are {', '.join(inputs)}.")
    profile = parsed.builder.create_optimization_profile()
    with library.logging() as log:
        for name, span in bounds.items():
            if not inputs[name].is_shape_tensor and not len(inputs[name].shape):
                if span.opt:
                    raise unknown_rank_error(library, name)
                continue
            set_bounds = profile.set_shape_input if inputs[name].is_shape_tensor else profile.set_shape
            try:
                set_bounds(name, span.min, span.opt, span.max)
            except (RuntimeError, ValueError) as error:
                raise BuildError(f"The profile of {name!r} is not valid: {one_line(error)}.") from None
        if config.add_optimization_profile(profile) < 0:
            raise BuildError(f"A profile is not valid: {log.reason}.")


def mark_network(trt: Any, settings: BackendOptions, parsed: Parsed) -> None:
    """The flags that name tensors or layers. Raises TunerError where the model has no such thing."""
    _allow_formats(trt, "--inputIOFormats", settings.input_io_formats, parsed.inputs)
    _allow_formats(trt, "--outputIOFormats", settings.output_io_formats, parsed.outputs)
    if names := options.items(settings.mark_debug):
        tensors = {tensor.name: tensor for tensor in (*parsed.inputs, *parsed.layer_outputs)}
        for name in names:
            if name not in tensors or not parsed.network.mark_debug(tensors[name]):
                near = suggestion(name, tensors.keys() - {name})
                raise TunerError(f"--markDebug names {name!r}, which is no tensor that can be marked.{near}")
    if settings.mark_unfused_tensors_as_debug_tensors:
        parsed.network.mark_unfused_tensors_as_debug_tensors()
    for pattern in options.items(settings.decomposable_attentions):
        _allow_decomposing(trt, parsed, pattern)


def _allow_formats(trt: Any, flag: str, text: str | None, tensors: Sequence[Any]) -> None:
    given = options.io_formats(flag, text)
    if given and len(given) not in (1, len(tensors)):
        names = ", ".join(tensor.name for tensor in tensors)
        raise TunerError(f"{flag} has {len(given)} entries. Give one for all, or one for each of {names}.")
    for tensor, (dtype, formats) in zip(tensors, given * len(tensors), strict=False):
        if dtype and dtype != tensor.dtype.name:
            raise TunerError(
                f"{flag} asks for {tensor.name!r} as {dtype}, but it is {tensor.dtype.name}, and an engine takes its "
                "types from the model. Cast it there, or give the format alone."
            )
        tensor.allowed_formats = sum(1 << int(getattr(trt.TensorFormat, name)) for name in formats)


def _allow_decomposing(trt: Any, parsed: Parsed, pattern: str) -> None:
    attentions = []
    for layer in parsed.layers:
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            # The binding hands out every layer as its base class.
            layer.__class__ = trt.IAttentionInputLayer
            attentions.append(layer.attention)
    named = [attention for attention in attentions if options.matches(pattern, attention.name)]
    if not named and pattern != "*":
        known = ", ".join(attention.name for attention in attentions[:5]) or "none"
        raise TunerError(f"--decomposableAttentions names {pattern!r}, but the model's Attention nodes are: {known}.")
    for attention in named:
        attention.decomposable = True
