"""A worker's answer as a row of the cache."""

import math
from typing import cast

from msgspec.structs import replace

from routes.route import Route
from tuner.data.accuracy.result import Checked
from tuner.execution.protocol import Outcome
from tuner.measure.messages import TrialResult
from tuner.store.history import History
from tuner.store.rows import Status, Trial


def trial_row(history: History, route: Route, result: TrialResult, outcome: Outcome) -> Trial:
    row = Trial(
        iter=history.next_iter,
        build_route=str(route),
        crash=False,
        error_message="",
        status="ok",
        build_time=result.build_seconds,
        load_time=result.load_seconds,
        trial_time=outcome.seconds,
        notes=result.notes,
    )
    if result.failure:
        return failed(row, cast(Status, result.failure), result.error)
    twin = None if route in history.entries else history.by_identity.get(result.identity or "")
    if twin:
        own = {name: getattr(row, name) for name in ("iter", "build_route", "build_time", "trial_time")}
        row = replace(twin.trial, **own, twin=twin.trial.iter)
    elif timing := result.timing:
        row = replace(
            row,
            gpu_time=timing.default_ms * timing.ratio,
            ratio=timing.ratio,
            ratio_error=timing.error * timing.ratio if math.isfinite(timing.error) else None,
            default_time=timing.default_ms,
            accuracy=result.accuracy,
            method=result.method,
            conditions=result.conditions,
            parts=result.time_shares,
        )
        if history.settings.goal.of_size and result.engine_bytes:
            anchor = (
                None
                if history.anchor is None or history.anchor == route
                else history.entries[history.anchor].trial.engine_bytes
            )
            row = replace(row, ratio=result.engine_bytes / (anchor or result.engine_bytes), ratio_error=0.0)
    row = replace(
        row,
        engine=result.engine,
        engine_bytes=result.engine_bytes or None,
        engine_hash=outcome.files[result.engine or ""],
        engine_files=outcome.files,
        identity=result.identity,
    )
    if row.accuracy:
        row = judged(history, route, row, row.accuracy)
    return replace(row, status="duplicate") if twin else row


def judged(history: History, route: Route, row: Trial, accuracy: Checked) -> Trial:
    gate = history.gate_once_added(route, accuracy.overall)
    return replace(
        row,
        accuracy=accuracy,
        accuracy_loss=gate.loss(accuracy.overall),
        error_message=gate.why(accuracy.overall) or "",
        status="ok" if gate.passes(accuracy.overall) else "inaccurate",
    )


def failed(row: Trial, status: Status, reason: str | None) -> Trial:
    return Trial(
        iter=row.iter,
        build_route=row.build_route,
        crash=True,
        error_message=(reason or "no reason was given")[:2000],
        status=status,
        build_time=row.build_time,
        trial_time=row.trial_time,
    )
