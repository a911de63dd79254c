"""Reading the caches that trtexec writes, as if they were ours."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from routes.route import Route
from tuner.backends.choice import TRTEXEC_BACKEND, trtexec_knobs
from tuner.core.errors import TunerError
from tuner.core.plain import Plain
from tuner.settings import Settings
from tuner.settings.arguments import is_taken, read_arguments
from tuner.settings.forms import Given, read_given, relative_to
from tuner.settings.trtexec import NO_EFFECT
from tuner.store.explanations import why_not
from tuner.store.history import History
from tuner.store.migrations.revisions import REVISION
from tuner.store.rows import FORMAT_VERSION, Header, Row, Status, Trial
from tuner.store.writing import stored_settings

# The flags that we lack and can go on without: they shape what trtexec prints or how it times, not the engine.
_HARMLESS = re.compile(
    "--(dump.*|export.*|avgRuns|percentile|timeDeserialize|timeRefit|sleepTime|idleTime|threads|nvtxMode)"
)
_REPLACED = ("--tuneBuildRoutes", "--tuneBuildRouteFile", "--tuningCacheFile", "--continue")
_SEARCHES = {"exhaustive": "full", "mixedfast": "mixed-fast"}
_UNPAIRED = "trtexec measured its routes once each and not in pairs, so small differences are noise."
_FROM_TORCH = (
    "Torch-TensorRT wrote this cache, for part of a PyTorch graph. It measured its routes once each and not in pairs, "
    "so small differences are noise."
)
_UNCHECKED = "trtexec had no references, so it checked no route's accuracy."
_LAST_SAMPLE = "trtexec records the loss of the last sample only, not the worst."


class _Header(msgspec.Struct):
    """The first line of trtexec's cache."""

    tuning_expr: str
    tuner_version: str = ""
    accuracy_algorithm: str = "L0"
    accuracy_parameter: dict[str, float | None] = {}
    searching_algorithm: str = "fast"
    command_line: str = ""
    default_build_route: str = ""
    """Every knob's default, whatever the expression fixes."""
    files: dict[str, Any] | None = None
    argv: list[str] = []


class _Row(msgspec.Struct):
    """One route in trtexec's cache."""

    build_route: str
    crash: bool = False
    error_message: str | None = None
    accuracy_loss: dict[str, float | None] | None = None
    """null is how its JSON library writes NaN and infinity."""
    gpu_time: float | None = None


def open_history(path: Path, fields: dict[str, Any]) -> tuple[History, Callable[[bytes], Row | None]]:
    """The history before any row, and the function that reads each."""
    theirs = msgspec.convert(fields, _Header, strict=False)
    settings = _settings(theirs, path.parent)
    _, lacking = _read_argv(theirs.argv, path.parent)
    samples = len(settings.load_ref_outputs)
    # Torch-TensorRT writes the same format, with a key that names the part of a PyTorch graph that it tuned.
    is_from_torch = "partition_key" in fields
    notes = _notes(samples, lacking, is_from_torch)
    header = Header(
        **asdict(replace(theirs, default_build_route=str(_baseline(theirs)), files=theirs.files or {})),
        format_version=FORMAT_VERSION,
        settings=stored_settings(settings),
        folder=str(path.parent),
        fingerprint={"back end": TRTEXEC_BACKEND},
        reference="files" if samples else None,
        timed_shapes=settings.shapes or settings.opt_shapes or "",
        revision=REVISION,
        notes=tuple(notes),
    )
    history = History(path, header)
    history.is_foreign = True
    history.is_from_torch = is_from_torch
    return history, lambda line: _trial(msgspec.convert(json.loads(line), _Row, strict=False), history)


def _notes(samples: int, lacking: list[str], is_from_torch: bool) -> list[str]:
    """`samples` is how many had references, and `lacking` are the flags that we cannot read."""
    if is_from_torch:
        notes = [_FROM_TORCH]
    elif samples == 0:
        notes = [_UNPAIRED, _UNCHECKED]
    elif samples == 1:
        notes = [_UNPAIRED]
    else:
        notes = [_UNPAIRED, _LAST_SAMPLE]
    if lacking:
        notes.append(f"trtexec ran with {', '.join(lacking)}, which the tuner does not take.")
    return notes


def check_continuable(foreign: History) -> None:
    if foreign.is_from_torch:
        raise TunerError(
            f"Cannot continue {foreign.path}: Torch-TensorRT wrote it, for a PyTorch graph that the tuner cannot "
            "build. Continue it there, or export the model to ONNX and start a new sweep with --warmStart on it."
        )


def continued_rows(foreign: History, settings: Settings) -> list[Row]:
    """The rows with which a sweep under `settings` goes on from trtexec's."""
    _, lacking = _read_argv(foreign.header.argv, foreign.path.parent)
    needed = [flag for flag in lacking if not _HARMLESS.fullmatch(flag)]
    if needed:
        raise TunerError(
            f"Cannot continue {foreign.path}: trtexec ran with {', '.join(needed)}, which the tuner does not take, so "
            "it would tune other engines. Continue it with trtexec, or start a new sweep with --warmStart on it."
        )
    algorithm = foreign.gate.algorithm
    foreign.adjust(settings)
    if foreign.gate.algorithm != algorithm and any(entry.trial.accuracy_loss for entry in foreign.entries.values()):
        raise one_algorithm_error(algorithm, foreign.gate.algorithm)
    # The first route that ran is built again for others to be timed beside, so let that be the default.
    entries = sorted(foreign.entries.values(), key=lambda entry: entry.route != foreign.baseline)
    unit = next((entry.ratio for entry in entries if not entry.failed), 1.0)
    rows: list[Row] = []
    for entry in entries:
        row = replace(
            entry.trial,
            build_route=str(entry.route),
            status=foreign.status(entry),
            error_message=why_not(foreign, entry) or "",
        )
        if not entry.failed:
            row = replace(row, ratio=entry.ratio / unit)
        rows.append(row)
    return rows


def one_algorithm_error(recorded: str, asked: str) -> TunerError:
    return TunerError(
        f"trtexec recorded only the {recorded} loss of its routes, not {asked}. "
        f"Give --accuracyAlgorithm={recorded}, or run a new sweep, which records every algorithm."
    )


def _read_argv(argv: list[str], folder: Path) -> tuple[Given, list[str]]:
    """The settings in trtexec's command line, and the flags that we cannot read."""
    words, lacking = [], []
    for word in argv[1:]:
        flag = word.partition("=")[0]
        if flag in _REPLACED or flag[2:] in NO_EFFECT:
            continue
        if is_taken(flag[2:]):
            words.append(word)
        else:
            lacking.append(flag)
    try:
        plain = read_arguments(words).plain
    except TunerError:
        return {}, ["a command line"]
    given, refused = _read_each(plain, folder)
    return given, [*dict.fromkeys(lacking), *refused]


def _read_each(plain: Plain, folder: Path) -> tuple[Given, list[str]]:
    """A value that only trtexec takes must not keep a report from being read."""
    given: Given = {}
    refused = []
    for name, value in plain.items():
        try:
            given |= read_given({name: value}, relative_to(folder))
        except TunerError:
            refused.append(f"--{name}={value}")
    return given, refused


def _settings(theirs: _Header, folder: Path) -> Settings:
    """The command line comes first, as the header's own ε has been through float32."""
    files, epsilon = theirs.files or {}, theirs.accuracy_parameter.get("epsilon") or 0
    search = re.sub("[-_]", "", theirs.searching_algorithm.lower())
    stated = {
        "model": files.get("onnx"),
        "saveEngine": files.get("save_engine"),
        "tuningSearch": _SEARCHES.get(search, search),
        "accuracyAlgorithm": theirs.accuracy_algorithm,
        "accuracyThreshold": epsilon if epsilon > 0 else None,
    }
    given = _read_each(stated, folder)[0] | _read_argv(theirs.argv, folder)[0]
    if not given.get("accuracy_threshold"):
        given |= {"accuracy_algorithm": None, "accuracy_threshold": None}
    given |= {"tune_build_routes": theirs.tuning_expr, "backend": TRTEXEC_BACKEND}
    return Settings(**given)


def _baseline(theirs: _Header) -> Route:
    """The expression's fixed values, and the default of each knob that it varies."""
    defaults = {name: knob.default for name, knob in trtexec_knobs().items()}
    defaults |= re.findall(r"([^\s=]+)=(\S+)", theirs.default_build_route)
    terms = Route.parse(re.sub(r"\[[^\[\]]*\]", lambda found: "".join(found[0].split()), theirs.tuning_expr))
    values = {}
    for name, value in terms.items():
        values[name] = value
        if value.startswith("["):
            first_listed = value.strip("[]").split("|")[0]
            values[name] = defaults.get(name, first_listed)
    return Route(values)


def _trial(row: _Row, history: History) -> Trial:
    time = row.gpu_time
    trial = Trial(
        iter=history.next_iter,  # trtexec 11.1 counts each phase from 0
        build_route=row.build_route,
        crash=False,
        error_message="",
        status="ok",
        imported=True,
    )
    if row.crash or time is None or not 1e-9 <= time <= 1e9:
        status, message = _failure(row)
        return replace(trial, crash=True, status=status, error_message=message)
    first = time
    if history.anchor is not None:
        first = history.told[history.anchor].trial.gpu_time or time
    status, message, losses = _judge(row, history.settings)
    return replace(trial, status=status, error_message=message, accuracy_loss=losses, gpu_time=time, ratio=time / first)


def _failure(row: _Row) -> tuple[Status, str]:
    if (row.error_message or "").startswith("missing tuning result file"):
        return "build-failed", "trtexec got no result from the build, and recorded no reason"
    return "crashed", row.error_message or "trtexec recorded no time"


def _judge(row: _Row, settings: Settings) -> tuple[Status, str, dict[str, float] | None]:
    """Of a loss that is too large, trtexec says only that its child process failed."""
    losses = {name: math.nan if loss is None else loss for name, loss in (row.accuracy_loss or {}).items()}
    epsilon = settings.accuracy_threshold or math.inf
    if any(map(math.isnan, losses.values())):
        return "inaccurate", "its loss is not a number, which fails under any ε", losses
    if not row.error_message:
        return "ok", "", losses or None
    if any(loss >= epsilon * (1 - 1e-6) for loss in losses.values()):
        return "inaccurate", f"its {settings.accuracy_algorithm} loss is above ε", losses
    # These losses are not the worst, so no other ε may admit the route on their word.
    return "inaccurate", f"trtexec rejected it for a reason that it did not record: {row.error_message}", None
