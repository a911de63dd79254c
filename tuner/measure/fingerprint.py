"""Everything that a sweep's results depend on besides its settings, by names that a user can act on."""

import hashlib
from collections.abc import Mapping

from routes import Knobs
from tuner.backends.families import PRECISION
from tuner.backends.protocol import Platform
from tuner.core.plain import Plain, to_json
from tuner.execution.protocol import FileSet
from tuner.measure.options import MeasureOptions, input_paths, recorded_models

Fingerprint = dict[str, str]
_HASH = "sha256:"
_VARIABLE = "environment variable "


def of_files(settings: MeasureOptions, files: Mapping[str, FileSet]) -> Fingerprint:
    """By content alone, so that a moved or touched file is the same file."""
    found = {}
    for role, paths in input_paths(settings).items():
        hashes: list[str] = []
        for path in paths:
            hashes += files[str(path)].hashes.values()
        if role == "model" and len(hashes) > 1:
            found["model weights"] = _digest(hashes[1:])
            hashes = hashes[:1]
        if len(hashes) == 1:
            found[role] = _HASH + hashes[0]
        else:
            found[role] = _digest(hashes)
    for model in recorded_models(settings):
        if model.is_called:
            found[f"model {model.name}"] = _digest(list(files[str(model.file)].hashes.values()))
    return found


def of_platform(platform: Platform, knobs: Knobs) -> Fingerprint:
    # Precision regions follow from the model, and how far they are split from ε, which may change.
    listed = [(name, knob.allowed, knob.default) for name, knob in knobs.items() if not name.startswith(PRECISION)]
    found = {
        "back end": platform.backend,
        "back end version": platform.version,
        "device": platform.device,
        "knob list": _digest(listed),
    }
    for name, value in sorted(platform.environment.items()):
        found[_VARIABLE + name] = value
    return found


def platform_in(known: Fingerprint) -> Plain:
    """The fields of a `Platform` that a fingerprint fixes."""
    environment = {}
    for name, value in known.items():
        if name.startswith(_VARIABLE):
            environment[name.removeprefix(_VARIABLE)] = value
    return {"version": known.get("back end version"), "device": known.get("device"), "environment": environment}


def changes(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Each thing that differs, with both values where they can be read."""
    found = []
    for name in old | new:
        before = old.get(name, "unset")
        after = new.get(name, "unset")
        if before == after:
            continue
        if _HASH in before + after:
            found.append(name)
        else:
            found.append(f"{name} ({before}, now {after})")
    return found


def _digest(value: object) -> str:
    return _HASH + hashlib.sha256(to_json(value).encode()).hexdigest()
