"""Tuning caches written straight to a file, with no sweep."""

import random

from routes.route import Route
from tuner.data.accuracy.result import Accuracy, Checked
from tuner.store import writing
from tuner.store.rows import FORMAT_VERSION, Confirmed, Header, Result, Trial

RULE = {"accuracyAlgorithm": "lInf", "accuracyThreshold": 0.01}
DEFAULT_MS = 4.0
HOSTILE = "</script><img/src=x/onerror=alert(1)><b>{{7*7}}[red]&amp; \"',;=1+1 \x1b[2J\x07\u202e\r\n" + "w" * 300
_SCALES = {"l0": 1, "l1": 0.5, "l2": 0.25, "lInf": 1, "cos": 0.01, "relL2": 0.1}


def timed(changes, ratio, loss=0.0, fault=None, custom=None, **fields):
    """`loss` is the lInf of y, or of each output. The other algorithms give fixed multiples of it."""
    outputs = loss if isinstance(loss, dict) else {"y": loss}
    losses = {name: {key: scale * each for key, scale in _SCALES.items()} for name, each in outputs.items()}
    figures = {"ratio": ratio, "gpu_time": DEFAULT_MS * ratio, "default_time": DEFAULT_MS, "build_time": 1.5}
    return changes, {"status": "ok", "accuracy": Checked(Accuracy(losses, custom, fault)), **figures, **fields}


def failed(changes, message, status="build-failed"):
    return changes, {"status": status, "crash": True, "error_message": message}


def faster(winner, speedup):
    return Result(
        verdict="faster",
        winner=winner,
        finalists=(Confirmed(winner, speedup, (speedup - 0.02, speedup + 0.02), 0.01),),
        time_ms=DEFAULT_MS / speedup,
        default_time_ms=DEFAULT_MS,
    )


def write_cache(path, trials, result=None, default="-a=off -b=off -c=off", settings=RULE, **header):
    fields = {
        "format_version": FORMAT_VERSION,
        "tuner_version": "1.0",
        "accuracy_algorithm": "LInf",
        "accuracy_parameter": {},
        "searching_algorithm": "full",
        "command_line": "tuner run --model=model.onnx",
        "default_build_route": default,
        "tuning_expr": "-.*=*",
        "files": {},
        "argv": [],
        "settings": {"model": str(path.with_name("model.onnx")), "backend": "tensorrt", **settings},
        "folder": str(path.parent),
        "fingerprint": {"back end": "tensorrt", "device": "Simulated GPU"},
        "reference": "onnxruntime",
    }
    baseline = Route.parse(default)
    rows = [
        Trial(iter=at, build_route=str(baseline.derive(changes)), **{"crash": False, "error_message": ""} | row)
        for at, (changes, row) in enumerate(trials)
    ]
    writing.create(path, Header(**fields | header), [*rows, result] if result else rows)
    return path


def hostile_cache(folder):
    """Markup, formulas and control characters in every place where a user's or a compiler's text can be."""
    knobs = [f"-{number}{HOSTILE.split()[0].replace('=', ':')}" for number in range(6)]
    changes = " ".join(f"{knob}={HOSTILE.split()[0]}" for knob in knobs)
    trials = [
        timed("", 1, {HOSTILE: 0.0}),
        timed(changes, 0.5, {HOSTILE: 0.001}),
        timed(f"{knobs[0]}=on", 0.4, {HOSTILE: 0.5}),
        failed(f"{knobs[1]}=on", HOSTILE),
    ]
    texts = {"notes": (HOSTILE,), "fingerprint": {HOSTILE: HOSTILE}, "command_line": HOSTILE, "reference": HOSTILE}
    settings = RULE | {"model": str(folder / "<b>\x1b[2J.onnx")}
    default = " ".join(f"{knob}=off" for knob in knobs)
    return write_cache(folder / "<b>\x1b[2J'.jsonl", trials, default=default, settings=settings, **texts)


def write_long_cache(path, trials, knobs):
    """An unfinished sweep of random routes, each of which changes about half of the knobs."""
    rng = random.Random(0)
    names = [f"-family{number % 7}:some_knob_{number}" for number in range(knobs)]
    factors = {name: rng.uniform(0.85, 1.1) if at < 8 else 1.0 for at, name in enumerate(names)}
    rows = [timed("", 1.0)]
    while len(rows) < trials:
        chosen = [name for name in names if rng.random() < 0.5]
        changes = " ".join(f"{name}=on" for name in chosen)
        ratio = rng.lognormvariate(0, 0.01)
        for name in chosen:
            ratio *= factors[name]
        if rng.random() < 0.05:
            rows.append(failed(changes, f"no tactic fits node {rng.randrange(1000)}"))
        else:
            rows.append(timed(changes, ratio, 10 ** rng.gauss(-1 - 2 * ratio, 0.7)))
    return write_cache(path, rows, default=" ".join(f"{name}=off" for name in names))
