"""TensorRT's own knobs, live or bundled, the `-builder:` knobs, and which of them are worth a search."""

import mmap
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from routes import Knobs, RouteError
from routes.expression import literal_names
from routes.knobs import Knob
from tuner.backends.options import BackendOptions
from tuner.backends.protocol import KnobList
from tuner.backends.trt.library import Edition, Library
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
# The others leave an RTX engine byte for byte the same.
_RTX_KNOBS = (TF32.name, AUX_STREAMS.name)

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


def bundled_knobs() -> Knobs:
    return Knobs.from_json(resources.files(__package__).joinpath("knobs-11.3.json").read_text(encoding="utf-8"))


def live_knobs(library: Library, config: Any) -> Knobs:
    """From a builder config."""
    version = library.trt.__version__
    if not hasattr(config, "all_build_routes"):
        raise TunerError(f"TensorRT {version} has no build routes. Upgrade to 11.1.0.106 or later.")
    text = config.all_build_routes
    if not text.strip():
        raise TunerError(f"TensorRT {version} lists no knobs, as on Windows. Tune with a Linux build of TensorRT.")
    try:
        return Knobs.from_json(text)
    except RouteError as error:
        raise TunerError(f"TensorRT {version} gave a knob list that cannot be used. {error}") from None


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


def list_knobs(
    edition: Edition, settings: BackendOptions, native: Knobs, models: Sequence[Path], notes: tuple[str, ...] = ()
) -> KnobList:
    obeyed = [knob for name, knob in builder_knobs(settings).items() if not edition.is_rtx or name in _RTX_KNOBS]
    knobs = native + Knobs(obeyed)
    left_out = set(flag_values(settings))
    for word, operators in _SUBJECTS.items():
        names = [name for name in native if word in name]
        if names and models and not any(_may_hold(model, operators) for model in models):
            left_out.update(names)
    if models and SPARSITY.name in knobs.keys() - left_out:
        from tuner.backends.trt.sparsity import may_have_sparse_weights

        # Other variants are conversions of the first, and have its zeros.
        left_out.update(() if may_have_sparse_weights(models[0]) else [SPARSITY.name])
    searched = default_space(Knobs(knob for name, knob in knobs.items() if name not in left_out))
    if LEVEL.name not in knobs:
        return KnobList(knobs, searched, notes)
    usual = _LEVEL_COSTS[knobs[LEVEL.name].default]
    return KnobList(knobs, searched, notes, {LEVEL.name: {level: cost / usual for level, cost in _LEVEL_COSTS.items()}})


def default_space(knobs: Knobs) -> tuple[str, ...]:
    """The knobs worth a search: a name for all of its values, or a term such as `-a=[0|1]` for some."""
    terms = []
    for name, knob in knobs.items():
        if values := [value for value in SEARCHED_VALUES.get(name, ()) if knob.allows(value)]:
            terms.append(f"{name}=[{'|'.join(values)}]")
        elif not knob.open_ended and name not in UNSAFE | DEAD:
            terms.append(name)
    return tuple(terms)


def _may_hold(model: Path, operators: Sequence[bytes]) -> bool:
    """Looks for the names in the file's bytes, which needs no ONNX and errs only towards yes."""
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return any(data.find(operator) >= 0 for operator in operators)
    except (OSError, ValueError):
        return True


def refuse_native_knobs(settings: BackendOptions) -> None:
    """For TensorRT-RTX, where "unknown knob" would not say why."""
    names, native = literal_names(settings.expression), bundled_knobs()
    if asked := next((name for name in names if name in native), "--knobFile" if settings.knob_file else None):
        raise TunerError(
            f"TensorRT-RTX has no knobs of its own and drops build routes silently, so {asked} would do nothing. "
            "Use -builder: and -precision: knobs, or --backend tensorrt."
        )
