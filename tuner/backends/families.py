"""The families of knobs that one route can mix, and the parts of a route that are shown."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tuner.backends import BACKENDS
from tuner.backends import BUILDER as BUILDER

if TYPE_CHECKING:
    from routes.route import Route

PRECISION = "-precision:"
WORKLOAD = "-workload:"


def backend_prefixes() -> tuple[str, ...]:
    """The knob prefixes that the back ends declare."""
    return tuple(prefix for declared in BACKENDS.values() for prefix in declared.knob_prefixes)


def is_native(name: str) -> bool:
    """Whether a knob is TensorRT's own, and so goes to `build_route`."""
    return not name.lower().startswith((*backend_prefixes(), PRECISION, WORKLOAD))


def native_route(route: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in route.items() if is_native(name))


def describe(route: "Route") -> str:
    """What a route changes from the default."""
    return " ".join(f"{name}={value}" for name, value in route.changes.items()) or "the default"
