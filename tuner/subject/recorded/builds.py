"""Building a program's engines, and keeping the latest of each model for the routes that leave it as it is."""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from tuner.backends.protocol import Built
from tuner.core.errors import BuildError
from tuner.core.plain import from_plain, to_json
from tuner.data.samples.plan import SamplePlan
from tuner.subject.protocol import Workspace
from tuner.subject.recorded.manifest import BuiltPart, write_manifest
from tuner.subject.recorded.part import Part

_KEPT_BUILDS = 6
"""Of each model. A search varies one model around the default's or its leaders' other ones."""
_RECORD = "built.json"


def build_program(
    parts: Sequence[Part],
    route: Mapping[str, str],
    plan: SamplePlan,
    workspace: Workspace,
    folder: Path,
    fixed_noise: bool,
) -> Built:
    shelf = None
    if workspace.kept and len(parts) > 1:
        # Workers may serve several sweeps, and only a sweep's own builds are known to fit it.
        shelf = workspace.kept / f"builds-{_digest(str(workspace.prepared))}"
    is_repeated = shelf is not None and _note_route(shelf, _digest([sorted(route.items()), fixed_noise]))

    listed = {}
    builds = []
    for number, part in enumerate(parts):
        place = None
        if shelf:
            place = shelf / str(number) / _digest([sorted(part.own_route(route).items()), fixed_noise])
        built = None
        # A route is built a second time only to see how builds vary.
        if place and not is_repeated:
            built = _take(place, workspace.new_folder())
        if built is None:
            built = _build(part, route, plan, workspace.new_folder(), fixed_noise)
            if place:
                _keep(built, place)
        builds.append(built)
        listed[part.model.name] = _move(built, number, folder)
    return Built(
        write_manifest(listed, folder),
        _digest([built.identity for built in builds]),
        tuple(dict.fromkeys(note for built in builds for note in built.notes)),
        any(built.may_hide_code for built in builds),
    )


def _build(part: Part, route: Mapping[str, str], plan: SamplePlan, folder: Path, fixed_noise: bool) -> Built:
    own = part.own_plan(plan)
    try:
        return part.build(part.own_route(route), own, folder, fixed_noise=fixed_noise and own.is_random)
    except BuildError as error:
        raise BuildError(f"{part.model.name}: {error}") from None


def _move(built: Built, number: int, folder: Path) -> BuiltPart:
    weights = sorted(path for path in built.engine.parent.iterdir() if path != built.engine)
    for path in weights:
        shutil.move(path, folder / path.name)
    name = f"engine.{number}{built.engine.suffix}"
    shutil.move(built.engine, folder / name)
    return BuiltPart(name, tuple(path.name for path in weights), built.identity)


def _note_route(shelf: Path, key: str) -> bool:
    """Whether it had been noted before."""
    mark = shelf / "routes" / key
    mark.parent.mkdir(parents=True, exist_ok=True)
    was_there = mark.exists()
    mark.touch()
    return was_there


def _take(place: Path, folder: Path) -> Built | None:
    """None where that build is not kept, or another job has just dropped it."""
    try:
        built = from_plain(msgspec.json.decode((place / _RECORD).read_bytes()), Built)
        for path in (place / "files").iterdir():
            os.link(path, folder / path.name)
        os.utime(place)
    except OSError:
        return None
    return replace(built, engine=folder / built.engine.name)


def _keep(built: Built, place: Path) -> None:
    """As hard links, which take no time. A folder is renamed into its place or out of it, so it is whole or absent."""
    with suppress(OSError):
        arriving = place.parent.with_name(f"arriving-{os.getpid()}")
        shutil.rmtree(arriving, ignore_errors=True)
        shutil.copytree(built.engine.parent, arriving / "files", copy_function=os.link)
        (arriving / _RECORD).write_text(to_json(built))
        place.parent.mkdir(exist_ok=True)
        if not place.exists():
            arriving.rename(place)
        by_use = sorted(place.parent.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        for stale in by_use[:-_KEPT_BUILDS]:
            shutil.rmtree(stale.rename(arriving.with_name(f"leaving-{os.getpid()}")))
        shutil.rmtree(arriving, ignore_errors=True)


def _digest(value: object) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()
