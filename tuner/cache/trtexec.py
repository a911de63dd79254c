"""Reading the caches that trtexec writes, as if they were ours."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from routes.route import Route
from tuner.backends.trt.knobs import bundled_knobs
from tuner.cache.history import History
from tuner.cache.rows import FORMAT_VERSION, Duration, Header, Row, Status, Trial
from tuner.cache.writing import stored_settings
from tuner.settings import Settings
from tuner.settings.arguments import read_arguments
from tuner.settings.forms import read_given, relative_to


class _Header(msgspec.Struct):
    tuning_expr: str
    tuner_version: str = ""
    accuracy_algorithm: str = "L0"
    accuracy_parameter: dict[str, float | None] = {}
    searching_algorithm: str = "fast"
    command_line: str = ""
    default_build_route: str = ""
    files: dict[str, Any] = {}
    argv: list[str] = []


class _Row(msgspec.Struct):
    build_route: str
    crash: bool = False
    error_message: str | None = None
    accuracy_loss: dict[str, float | None] | None = None
    gpu_time: Duration | None = None


def open_history(path: Path, fields: dict[str, Any]) -> tuple[History, Callable[[bytes], Row | None]]:
    """The history before any row, and the function that reads each."""
    theirs = msgspec.convert(fields, _Header, strict=False)
    settings, notes = _settings(theirs, path.parent)
    theirs.default_build_route = str(_baseline(theirs))
    header = Header(
        **msgspec.structs.asdict(theirs),
        format_version=FORMAT_VERSION,
        settings=stored_settings(settings),
        folder=str(path.parent),
        fingerprint={"back end": "tensorrt"},
        reference="files" if settings.load_ref_outputs else None,
        notes=("trtexec measured these routes once each and not in pairs, so small differences are noise.", *notes),
    )
    history = History(path, header)
    history.is_foreign = True
    return history, lambda line: _trial(msgspec.json.decode(line, type=_Row, strict=False), history)


def _settings(theirs: _Header, folder: Path) -> tuple[Settings, list[str]]:
    arguments = read_arguments(theirs.argv[1:], skip_unsupported=True)
    plain = arguments.plain | {"tuneBuildRoutes": theirs.tuning_expr, "tuneBuildRouteFile": None, "backend": "tensorrt"}
    fallbacks = {
        "model": theirs.files.get("onnx"),
        "saveEngine": theirs.files.get("save_engine"),
        "tuningSearch": {"exhaustive": "full"}.get(search := theirs.searching_algorithm.lower(), search),
        "accuracyThreshold": theirs.accuracy_parameter.get("epsilon"),
    }
    plain = {key: value for key, value in fallbacks.items() if value} | plain
    if "accuracyThreshold" in plain:
        plain.setdefault("accuracyAlgorithm", theirs.accuracy_algorithm)
    else:
        plain.pop("accuracyAlgorithm", None)
    settings = Settings(**read_given(plain, relative_to(folder)))
    return replace(settings, tuning_cache_file=None), arguments.notes


def _baseline(theirs: _Header) -> Route:
    """The expression's fixed values, and the default of each knob that it varies."""
    defaults = {name: knob.default for name, knob in bundled_knobs().items()}
    defaults |= Route.parse(theirs.default_build_route)
    terms = Route.parse(re.sub(r"\[[^\[\]]*\]", lambda found: "".join(found[0].split()), theirs.tuning_expr))
    return Route(
        {
            name: defaults.get(name, value.strip("[]").split("|")[0]) if value.startswith("[") else value
            for name, value in terms.items()
        }
    )


def _trial(row: _Row, history: History) -> Trial:
    time = None if row.crash else row.gpu_time or None
    status: Status = "crashed" if time is None else "inaccurate" if row.error_message else "ok"
    first = history.told[history.anchor].trial.gpu_time if history.anchor is not None else time
    losses = {name: float("nan") if loss is None else loss for name, loss in (row.accuracy_loss or {}).items()}
    return Trial(
        iter=history.next_iter,  # trtexec 11.1 counts each phase from 0
        build_route=row.build_route,
        crash=time is None,
        error_message=row.error_message or ("" if time else "trtexec recorded no time"),
        accuracy_loss=losses or None,
        gpu_time=time,
        status=status,
        ratio=min(max(time / first, 1e-30), 1e30) if time and first else None,
        imported=True,
    )
