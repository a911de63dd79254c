"""Histories and verdicts from plain values, with no job and no file."""

from pathlib import Path

from routes.route import Route
from tuner.store.history import History
from tuner.store.rows import FORMAT_VERSION, Confirmed, Header, Result, Trial

KNOBS = ["-a", "-b", "-c", "-d", "-e", "-ort:threads"]
BASELINE = Route(dict.fromkeys(KNOBS, "off"))


def changes(knobs):
    return dict.fromkeys(knobs.split(), "on")


def history_of(ratios, **settings):
    """`ratios` has each route's time over the default's, by the knobs that it turns on. The default is trial 0."""
    header = Header(
        format_version=FORMAT_VERSION,
        tuner_version="",
        accuracy_algorithm="RelL2",
        accuracy_parameter={},
        searching_algorithm="adaptive",
        command_line="",
        default_build_route=str(BASELINE),
        tuning_expr="",
        files={},
        argv=[],
        settings={"backend": "onnxruntime", **settings},
        folder="/nowhere",
        fingerprint={},
        revision=1,
    )
    history = History(Path("/nowhere/cache.jsonl"), header)
    for knobs, ratio in {"": 1.0, **ratios}.items():
        add(history, knobs, ratio)
    return history


def add(history, knobs, ratio, status="ok", error_message="", **fields):
    route = BASELINE.with_changes(changes(knobs))
    fields.setdefault("engine_bytes", 100)
    trial = Trial(
        iter=history.next_iter,
        build_route=str(route),
        crash=False,
        error_message=error_message,
        status=status,
        ratio=ratio,
        **fields,
    )
    return history.add(route, trial)


def names(entries):
    return [" ".join(entry.route.changes) for entry in entries]


def verdict(word, winner, timings=None, **fields):
    """`timings` has each finalist's lowest, likeliest and highest speed-up, by its trial."""
    finalists = [Confirmed(at, speedup, (low, high), 0.01) for at, (low, speedup, high) in (timings or {}).items()]
    return Result(verdict=word, winner=winner, finalists=tuple(finalists), **fields)
