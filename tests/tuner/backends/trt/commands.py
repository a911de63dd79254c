"""Flags for a quick sweep, and reading what it leaves."""

import json
from pathlib import Path

from tuner.core.files import sha256

QUICK = ["--warmUp=0", "--duration=0", "--iterations=5"]


def trials(cache="model.tuning.jsonl"):
    rows = map(json.loads, Path(cache).read_text().splitlines())
    return [row for row in rows if row["kind"] == "trial"]


def route_of(engine, cache="model.tuning.jsonl"):
    """The route of the first trial that built and timed this very file."""
    return next(row["build_route"] for row in trials(cache) if row["engine_hash"] == sha256(Path(engine)))
