"""A worker's answer as a row of the cache."""

import math
from typing import cast

from msgspec.structs import replace

from routes.route import Route
from tuner.data.accuracy.result import Checked
from tuner.execution.protocol import Outcome
from tuner.measure.messages import TrialResult
from tuner.measure.timing.estimate import Estimate
from tuner.store.history import History
from tuner.store.rows import Status, Trial

_MAX_REASON = 2000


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
        check_time=result.check_seconds,
        timing_time=result.timing_seconds,
        reading_time=result.reading_seconds,
        notes=result.notes,
    )
    if result.failure:
        return failed(row, cast(Status, result.failure), result.error)
    twin = None
    if result.identity and route not in history.entries:
        twin = history.by_identity.get(result.identity)
    if twin:
        row = _with_results_of(twin.trial, row)
    elif result.timing:
        row = _with_measurements(row, result, result.timing)
        if history.settings.goal.of_size and result.engine_bytes:
            row = replace(row, ratio=_size_ratio(history, route, result.engine_bytes), ratio_error=0.0)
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
    if twin:
        return replace(row, status="duplicate")
    return row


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
        error_message=(reason or "no reason was given")[:_MAX_REASON],
        status=status,
        build_time=row.build_time,
        trial_time=row.trial_time,
    )


def _with_results_of(twin: Trial, row: Trial) -> Trial:
    return replace(
        twin,
        iter=row.iter,
        build_route=row.build_route,
        build_time=row.build_time,
        trial_time=row.trial_time,
        twin=twin.iter,
    )


def _with_measurements(row: Trial, result: TrialResult, timing: Estimate) -> Trial:
    ratio_error = None
    if math.isfinite(timing.error):
        ratio_error = timing.error * timing.ratio
    return replace(
        row,
        gpu_time=timing.default_ms * timing.ratio,
        ratio=timing.ratio,
        ratio_error=ratio_error,
        default_time=timing.default_ms,
        accuracy=result.accuracy,
        method=result.method,
        conditions=result.conditions,
        parts=result.time_shares,
    )


def _size_ratio(history: History, route: Route, engine_bytes: int) -> float:
    if history.anchor is None or history.anchor == route:
        return 1.0
    anchor_bytes = history.entries[history.anchor].trial.engine_bytes
    return engine_bytes / (anchor_bytes or engine_bytes)
