"""The four families of knobs that one route can mix, and the parts of a route that are shown."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from routes.route import Route

BUILDER = "-builder:"
ORT = "-ort:"
BACKEND_FAMILIES = BUILDER, ORT
PRECISION = "-precision:"
WORKLOAD = "-workload:"


def is_native(name: str) -> bool:
    """Whether a knob is TensorRT's own, and so goes to `build_route`."""
    return not name.lower().startswith((*BACKEND_FAMILIES, PRECISION, WORKLOAD))


def native_route(route: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in route.items() if is_native(name))


def describe(route: "Route") -> str:
    """What a route changes from the default."""
    return " ".join(f"{name}={value}" for name, value in route.changes.items()) or "the default"
