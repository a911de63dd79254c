"""TensorRT's own knobs, live or bundled, the `-builder:` knobs, and which of them are worth a search."""

import json
import mmap
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

from routes import Knobs, RouteError
from routes.expression import literal_names
from routes.knobs import Knob
from tuner.backends.options import BackendOptions
from tuner.backends.protocol import KnobList
from tuner.backends.trt import releases
from tuner.backends.trt.library import Library
from tuner.core.errors import TunerError

BUNDLED_NOTE = "No working TensorRT here, so its knobs come from the bundled 11.3 list. Yours may differ."

LEVEL = Knob("-builder:optimization_level", tuple("012345"), "3", "Higher levels try more kernels and build slower.")
TF32 = Knob("-builder:tf32", ("on", "off"), "on", "Float32 products may round their inputs to TF32.")
AUX_STREAMS = Knob(
    "-builder:max_aux_streams", ("auto", "0", "1", "2", "4"), "auto", "Extra streams for independent layers."
)
SPARSITY = Knob("-builder:sparsity", ("disable", "enable"), "disable", "Consider kernels for 2:4 sparse weights.")
TILING = Knob("-builder:tiling_optimization_level", tuple("0123"), "0", "How hard to search for tilings across layers.")
MAX_TACTICS = Knob("-builder:max_tactics", ("-1",), "-1", "Kernels timed per layer; -1 is automatic.", open_ended=True)
AVG_TIMING = Knob("-builder:avg_timing", ("1",), "8", "Timings averaged to choose a kernel.", open_ended=True)
IDLE_ON_RTX = (LEVEL.name, SPARSITY.name, TILING.name, MAX_TACTICS.name, AVG_TIMING.name)
"""These leave an RTX engine byte for byte the same."""

UNSAFE = frozenset(
    {
        # NVIDIA marks these as required, as having a precondition, or as for its own tests.
        "-kgen:lower_gelu",
        "-kgen:lower_gelu_erf",
        "-slice_elim_copy:ignore_io_check",
        "-custom_layer_transform:noop",
        # These assume things about the data, so they can be right on every sample and wrong in production.
        "-mha_fusion:v2:causal_mask",
        "-mha_fusion:v2:skip_causal",
        "-mha_fusion:v2:allow_imprecise_pred_identify",
        "-formats:assume_0_padded_for_first_conv",
        # These contradict each other.
        "-force_conv_nhwc",
        "-force_conv_nchw",
        # This one has crashed the builder.
        TILING.name,
    }
)

# They steer cuBLAS and cuDNN, which TensorRT 11 no longer uses.
DEAD = frozenset({"-tactic:cublas", "-tactic:cublasLt", "-tactic:cudnn", "-force_conv_tensorcore"})

SEARCHED_VALUES = {
    # TensorRT lists these as integers, and only their help says that they are enums.
    "-mha_fusion:v2:bmm1_acc": ("0", "1", "2"),
    "-mha_fusion:v2:bmm2_acc": ("0", "1", "2"),
    "-mha_fusion:v2:compute_groups": ("0", "1", "2"),
    "-mha_fusion:v2:mutex": ("0", "1", "2"),
    "-mha_fusion:v2:ws:grid_strategy": ("0", "1", "2", "3"),
    "-mha_fusion:v2:war": ("0", "1", "2"),
    "-mha_fusion:gemv_v1:intermediate_type": ("0", "2"),
    "-kgen:red_epilog_fusion:lvl": ("1", "2"),
    "-kgen:reduction_algo": ("0", "1", "2", "4"),
    "-kgen:topk_algo": ("0", "16", "32", "64"),
    # 2 gave no engine in any published sweep, and 3 goes further.
    "-kgen:codegen:cuda_tile": ("0", "1"),
    # Level 0 chooses kernels without timing them, and gave an engine 1.8 times as slow.
    LEVEL.name: tuple("12345"),
}

# In published runs, a build at each level took this many times as long as at level 3. Those of 4 and 5 are geometric
# means of the least (0.98 and 1.2) and the most (6.3) that was seen.
_LEVEL_COSTS = {"0": 0.38, "1": 0.53, "2": 1.1, "3": 1.0, "4": 2.5, "5": 2.75}

# Knobs whose names hold the word act only on a model with one of these operators.
# "Exp" comes with its field's tag and length, to tell it from Expand.
_SUBJECTS = {
    "mha": (b"Softmax", b"Attention", b"\x22\x03Exp"),
    "deconv": (b"ConvTranspose",),
    "topk": (b"TopK", b"ArgMax", b"ArgMin", b"Hardmax", b"NonMaxSuppression"),
}

_LIVELY_ODDS = 4.0
"""For a value that changed a plan in TensorRT-RTX. TensorRT has more tactics, so the others keep their usual odds."""
# The operators for which `lively-knobs.json` lists those values, each with its kin. A Gemm is not among them: the CNN
# that was asked ends in one, and a transformer also has products of the other kinds.
_KIN = {"Conv": (b"Conv",), "MatMul": (b"MatMul", b"Einsum", b"Attention")}


def bundled_knobs() -> Knobs:
    return Knobs.from_json(resources.files(__package__).joinpath("knobs-11.3.json").read_text(encoding="utf-8"))


def live_knobs(library: Library) -> Knobs:
    """None where there are no build routes: before 11.1.0.106, on Windows, and in TensorRT-RTX."""
    with library.starting():
        builder = library.trt.Builder(library.logger)
    config = builder.create_builder_config()
    if not hasattr(config, "all_build_routes") or not config.all_build_routes.strip():
        return Knobs()
    try:
        return Knobs.from_json(config.all_build_routes)
    except RouteError as error:
        raise TunerError(f"TensorRT {library.trt.__version__} gave a knob list that cannot be used. {error}") from None


def no_routes_message(library: Library, asked: str) -> str:
    return (
        f"TensorRT {library.trt.__version__} has no build routes, so {asked} would do nothing. "
        "Use -builder: and -precision: knobs, or upgrade to a Linux build of 11.1.0.106 or later."
    )


def lacking_builder_knobs(library: Library) -> list[str]:
    """Those that this release does not have."""
    needs = {TILING.name: releases.TILING, MAX_TACTICS.name: releases.MAX_TACTICS}
    return [name for name, member in needs.items() if not releases.has(library.trt, member)]


def flag_values(settings: BackendOptions) -> dict[str, str]:
    """The `-builder:` knobs that flags have set."""
    values = {
        LEVEL.name: settings.builder_optimization_level,
        TF32.name: "off" if settings.no_tf32 else None,
        AUX_STREAMS.name: settings.max_aux_streams,
        SPARSITY.name: settings.sparsity,
        TILING.name: settings.tiling_optimization_level,
        MAX_TACTICS.name: settings.max_tactics,
        AVG_TIMING.name: settings.avg_timing,
    }
    return {name: str(value) for name, value in values.items() if value is not None}


def builder_knobs(settings: BackendOptions) -> Knobs:
    fixed = flag_values(settings)
    knobs = (LEVEL, TF32, AUX_STREAMS, SPARSITY, TILING, MAX_TACTICS, AVG_TIMING)
    return Knobs(replace(knob, default=fixed.get(knob.name, knob.default)) for knob in knobs)


def list_knobs(settings: BackendOptions, native: Knobs, lacking: Collection[str], models: Sequence[Path]) -> KnobList:
    """`lacking` names the `-builder:` knobs that would not be obeyed."""
    knobs = native + Knobs(knob for name, knob in builder_knobs(settings).items() if name not in lacking)
    left_out = set(flag_values(settings))
    for word, operators in _SUBJECTS.items():
        names = [name for name in native if word in name]
        if names and models and not any(_may_hold(model, operators) for model in models):
            left_out.update(names)
    if models and SPARSITY.name in knobs.keys() - left_out:
        from tuner.backends.trt.sparsity import may_have_sparse_weights

        # Other variants are conversions of the first, and have its zeros.
        left_out.update(() if may_have_sparse_weights(models[0]) else [SPARSITY.name])
    listed = replace(default_space(Knobs(knob for name, knob in knobs.items() if name not in left_out)), knobs=knobs)
    listed = replace(listed, odds=_odds(native, models))
    if LEVEL.name not in knobs:
        return listed
    usual = _LEVEL_COSTS[knobs[LEVEL.name].default]
    costs = {level: cost / usual for level, cost in _LEVEL_COSTS.items()}
    return replace(listed, build_costs={LEVEL.name: costs})


def _odds(native: Knobs, models: Sequence[Path]) -> dict[str, float]:
    """Where to look first, by the operators that the models have. `scripts/bench/tensorrt_knobs.py` writes the list."""
    if not native:
        return {}
    lively = json.loads(resources.files(__package__).joinpath("lively-knobs.json").read_text(encoding="utf-8"))
    odds = {}
    for operator in _hinted_operators(models):
        for setting in lively[operator]:
            name, _, value = setting.partition("=")
            if name in native and native[name].allows(value) and value != native[name].default:
                odds[setting] = _LIVELY_ODDS
    return odds


def _hinted_operators(models: Sequence[Path]) -> list[str]:
    held = [operator for operator, kin in _KIN.items() if any(_may_hold(model, kin) for model in models)]
    if not held and any(_may_hold(model, [b"Gemm"]) for model in models):
        return ["MatMul"]
    return held


def default_space(knobs: Knobs) -> KnobList:
    """These knobs, with those of them that are worth a search."""
    searched = []
    searched_values = {}
    for name, knob in knobs.items():
        values = tuple(value for value in SEARCHED_VALUES.get(name, ()) if knob.allows(value))
        if values:
            searched_values[name] = values
        if values or not (knob.open_ended or name in UNSAFE | DEAD):
            searched.append(name)
    return KnobList(knobs, tuple(searched), searched_values=searched_values)


def _may_hold(model: Path, operators: Sequence[bytes]) -> bool:
    """Looks for the names in the file's bytes, which needs no ONNX and errs only towards yes."""
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return any(data.find(operator) >= 0 for operator in operators)
    except (OSError, ValueError):
        return True


def native_request(settings: BackendOptions) -> str | None:
    """The first thing asked for that needs build routes. Where there are none, "unknown knob" would not say why."""
    native = bundled_knobs()
    for name in literal_names(settings.expression):
        if name in native:
            return name
    return "--knobFile" if settings.knob_file else None
