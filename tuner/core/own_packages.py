"""`routes` and `workloads` are common names, so a user's own may stand before ours on the import path."""

import hashlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_PACKAGES = ("routes", "workloads")
HOME = Path(__file__).parents[2]
_set_aside: dict[str, ModuleType] = {}


class _OwnFinder:
    """Finds our packages beside this one, whatever the import path says."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(name, [str(HOME)]) if name in _PACKAGES else None


def code_digest() -> str:
    """Two checkouts can differ under one version number."""
    paths = [path for name in ("routes", "tuner", "workloads") for path in sorted((HOME / name).rglob("[a-z_]*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths)).replace(b"\r\n", b"\n")).hexdigest()[:8]


def _is_shadowed(package: str) -> bool:
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
    return not (spec and spec.origin and Path(spec.origin).resolve().parent == (HOME / package).resolve())


def _take(packages: list[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


@contextmanager
def own_packages() -> Iterator[None]:
    """Inside the block those names mean our packages. Afterwards they mean the user's again."""
    shadowed = [package for package in _PACKAGES if _is_shadowed(package)]
    if not shadowed:
        yield
        return
    theirs = _take(shadowed)
    sys.modules.update(_set_aside)
    sys.meta_path.insert(0, _OwnFinder)
    try:
        yield
    finally:
        sys.meta_path.remove(_OwnFinder)
        _set_aside.update(_take(shadowed))
        sys.modules.update(theirs)
