"""Which back end a request means. `auto` never lets ONNX Runtime stand in for a request that needs TensorRT."""

import importlib.util

from routes.expression import literal_names, named_knobs
from tuner.errors import TunerError
from tuner.families import BUILDER, ORT, is_native
from tuner.settings import Settings
from tuner.settings.table import FLAGS

_ENGINE_SUFFIXES = (".plan", ".engine", ".trt")
INSTALL_TENSORRT = "Install it with the `tensorrt` extra, on a machine with an NVIDIA GPU."


def choose_backend(settings: Settings) -> tuple[str, str]:
    """The back end's name, and the line that says so."""
    need = _need_for_tensorrt(settings)
    if settings.backend == "onnxruntime" and need:
        raise TunerError(f"{need} needs TensorRT, but the back end is onnxruntime. Drop one of the two.")
    if settings.backend != "auto":
        return settings.backend, f"Back end: {settings.backend}."
    if is_tensorrt_installed():
        if any(name.lower().startswith(ORT) for name in _names(settings)):
            raise TunerError("-ort: knobs are ONNX Runtime's, but TensorRT is installed. Add --backend onnxruntime.")
        return "tensorrt", "Back end: TensorRT, which is installed."
    if need and settings.dry_run:
        return "tensorrt", f"Back end: TensorRT, for {need[0].lower()}{need[1:]}."
    if need:
        raise TunerError(f"{need} needs TensorRT, which is not installed. {INSTALL_TENSORRT}")
    return "onnxruntime", "Back end: ONNX Runtime on the CPU, as TensorRT is not installed."


def is_tensorrt_installed() -> bool:
    """A broken install counts, so that it is reported. A folder of the user's that has the name does not."""
    specs = (importlib.util.find_spec(name) for name in ("tensorrt", "tensorrt_bindings"))
    return any(spec and spec.origin for spec in specs)


def _names(settings: Settings) -> list[str]:
    return literal_names(settings.tune_build_routes or settings.set_build_route or "")


def _need_for_tensorrt(settings: Settings) -> str | None:
    unset = Settings()
    for name, flag in FLAGS.items():
        if flag.needs_tensorrt and getattr(settings, name) != getattr(unset, name):
            return f"--{flag.name}"
    if settings.knob_file and not settings.dry_run:
        return "--knobFile"
    if settings.save_engine and settings.save_engine.suffix.lower() in _ENGINE_SUFFIXES:
        return f"A {settings.save_engine.suffix} file (ONNX Runtime's engines end in .onnx)"
    # A pattern that starts with a wildcard suits any back end.
    names = [name for name in _names(settings) if name[1].isalnum()]
    if builder := next((name for name in names if name.lower().startswith(BUILDER)), None):
        return f"The knob {builder}"
    if native := [name for name in names if is_native(name)]:
        from tuner.backends.trt.knobs import bundled_knobs

        if known := named_knobs(" ".join(f"{name}=*" for name in native), bundled_knobs()):
            return f"The knob {known[0]}"
    return None
