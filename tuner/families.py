"""The four families of knobs that one route can mix."""

from collections.abc import Mapping

BUILDER = "-builder:"
ORT = "-ort:"
PRECISION = "-precision:"
WORKLOAD = "-workload:"


def is_native(name: str) -> bool:
    """Whether a knob is TensorRT's own, and so goes to `build_route`."""
    return not name.lower().startswith((BUILDER, ORT, PRECISION, WORKLOAD))


def native_route(route: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in route.items() if is_native(name))
