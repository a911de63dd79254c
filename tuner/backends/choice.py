"""Which back end a request means. `auto` never lets ONNX Runtime stand in for a request that needs TensorRT."""

import importlib.util
from pathlib import Path

from routes import Knobs
from routes.expression import literal_names, matching_knobs
from tuner.backends import BACKENDS, BUILDER
from tuner.backends.families import is_native
from tuner.backends.options import BackendOptions
from tuner.backends.protocol import KnobList
from tuner.core.errors import TunerError

TRTEXEC_BACKEND = "tensorrt"
_PLAN_SUFFIXES = (".plan", ".engine", ".trt")
INSTALL_TENSORRT = "Install it with the `tensorrt` or `tensorrt-cu12` extra, on a machine with an NVIDIA GPU."


def choose_backend(settings: BackendOptions, tensorrt_flag: str | None = None) -> tuple[str, str]:
    """The back end's name, and the line that says so. `tensorrt_flag` was given, and only TensorRT takes it."""
    need = tensorrt_flag or _need_for_tensorrt(settings)
    if settings.backend == "onnxruntime" and need:
        raise TunerError(f"{need} needs TensorRT, but the back end is onnxruntime. Drop one of the two.")
    if settings.backend != "auto":
        return settings.backend, f"Back end: {settings.backend}."
    if is_tensorrt_installed():
        _refuse_knobs_of_others(settings, "tensorrt", "TensorRT is installed")
        return "tensorrt", "Back end: TensorRT, which is installed."
    if need and settings.dry_run:
        return "tensorrt", f"Back end: TensorRT, for {need[0].lower()}{need[1:]}."
    if need:
        raise TunerError(f"{need} needs TensorRT, which is not installed. {INSTALL_TENSORRT}")
    _refuse_knobs_of_others(settings, "onnxruntime", "ONNX Runtime is the default")
    return "onnxruntime", "Back end: ONNX Runtime on the CPU, as TensorRT is not installed."


def is_tensorrt_installed() -> bool:
    """A broken install counts, so that it is reported. A folder of the user's that has the name does not."""
    specs = (importlib.util.find_spec(name) for name in ("tensorrt", "tensorrt_bindings"))
    return any(spec and spec.origin for spec in specs)


def _names(settings: BackendOptions) -> list[str]:
    return literal_names(settings.expression)


def _refuse_knobs_of_others(settings: BackendOptions, chosen: str, why: str) -> None:
    """Name the back end to ask for, where the expression has knobs that `auto`'s choice lacks."""
    names = [name.lower() for name in _names(settings)]
    for backend, declared in BACKENDS.items():
        for prefix in declared.knob_prefixes:
            if prefix in BACKENDS[chosen].knob_prefixes:
                continue
            if any(name.startswith(prefix) for name in names):
                raise TunerError(f"{prefix} knobs belong to another back end, and {why}. Add --backend {backend}.")


def _need_for_tensorrt(settings: BackendOptions) -> str | None:
    if settings.knob_file and not settings.dry_run:
        return "--knobFile"
    if settings.save_engine and settings.save_engine.suffix.lower() in _PLAN_SUFFIXES:
        return f"A {settings.save_engine.suffix} file (ONNX Runtime's engines end in .onnx)"
    # A pattern that starts with a wildcard suits any back end.
    names = [name for name in _names(settings) if name[1].isalnum()]
    if builder := next((name for name in names if name.lower().startswith(BUILDER)), None):
        return f"The knob {builder}"
    native = [name for name in names if is_native(name)]
    if native and (known := matching_knobs(native, trtexec_knobs())):
        return f"The knob {known[0]}"
    return None


def backend_of(engine: Path) -> str:
    """The back end that declares a file to be its own."""
    try:
        engine.open("rb").close()
        for name, declared in BACKENDS.items():
            opens = declared.opens or declared.is_engine
            if opens(engine):
                return name
    except OSError as error:
        raise TunerError(f"Cannot read the engine {engine}: {error.strerror}. Check the path.") from None
    # A plan's first bytes are not documented, so its name counts too.
    if engine.suffix in _PLAN_SUFFIXES:
        return "tensorrt"
    raise TunerError(
        f"{engine} is not an engine of any back end ({', '.join(BACKENDS)}). "
        "Check the file, or name its back end with --backend."
    )


def trtexec_knobs() -> Knobs:
    from tuner.backends.trt.knobs import bundled_knobs

    return bundled_knobs()


def searched_by_default(knobs: Knobs) -> KnobList:
    """Of a list that a user has saved from trtexec."""
    from tuner.backends.trt.knobs import default_space

    return default_space(knobs)
