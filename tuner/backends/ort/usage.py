"""The lines that open a saved engine without this package."""

from collections.abc import Mapping

from tuner.backends.ort.options import ENUMS, UNOPTIMISED, run_options


def snippet(engine: str, route: Mapping[str, str]) -> str:
    """Python that leaves the open engine in `session`."""
    lines = ["import onnxruntime as ort", "options = ort.SessionOptions()"]
    for name, value in (UNOPTIMISED | run_options(route)).items():
        if "." in name:
            lines.append(f"options.add_session_config_entry({name!r}, {value!r})")
        elif name in ENUMS:
            lines.append(f"options.{name} = ort.{ENUMS[name]}.{value}")
        else:
            lines.append(f"options.{name} = {value!r}")
    lines.append(f"session = ort.InferenceSession({engine!r}, options, providers=['CPUExecutionProvider'])")
    return "\n".join(lines)
