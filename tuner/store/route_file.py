"""The route file that `--saveRoute` writes. It is a stored format: add fields with defaults, and change none."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from msgspec import Meta, Struct, structs

from routes import RouteError
from routes.expression import literal_names
from routes.route import Route
from routes.space import Space
from tuner.core.errors import TunerError, suggestion
from tuner.core.files import starts_with, write_text
from tuner.core.flag import Role
from tuner.core.flag_kinds import fold
from tuner.core.plain import from_plain, to_plain
from tuner.data.accuracy.bound import limits_by_output
from tuner.data.accuracy.gate import Gate, Limit, make_gate
from tuner.data.accuracy.rules import rule_for
from tuner.precision.region import Region
from tuner.settings import Settings
from tuner.settings.forms import read_settings, write_settings
from tuner.settings.gathering import check_combination
from tuner.settings.paths import OUTPUTS
from tuner.settings.table import FLAGS
from tuner.settings.yaml_file import read_yaml
from tuner.store.history import Entry, History
from tuner.store.migrations.revisions import REVISION, rules_of, upgrade_settings
from tuner.store.reading import HEADER_START
from tuner.store.region_names import signatures_of
from tuner.store.rows import Bytes, Duration, Ratio, Result
from tuner.store.rules import Rules
from tuner.subject.kinds import kind_of

FORMAT_VERSION = 1

# What a check must not write to, or be limited by, or that belongs to one machine or one search.
_LEFT_OUT = (
    *(name for name, flag in FLAGS.items() if flag.role is Role.ONCE),
    *OUTPUTS,
    *("save_all_engines", "max_trials", "tuning_time_out", "device", "knob_file", "tuning_search"),
    *("set_build_route", "skip_inference", "tune_build_route_file"),
)
_CLOSE = 1.05
"""Builds of one route differ by up to about 5%, so an engine that close to the winner might have won instead."""
_VERSION = re.compile(r"0*[1-9][0-9]{0,8}")
_HEADING = "# Written by `tuner run --saveRoute`, for `tuner check`. Paths are relative to this file.\n"

Epsilon = Annotated[float, Meta(ge=0)]


class Measured(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the sweep found of the route."""

    verdict: Literal["faster", "smaller", "keep-default", "no-baseline", "unconfirmed", "built"]
    speedup: Ratio | None = None
    interval: tuple[float, float] | None = None
    error: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    """The standard error of the speed-up's logarithm, for the two engines that were timed."""
    contenders: Annotated[int, Meta(ge=1, le=10**9)] = 1
    """How many engines came close to the winner, itself included. The more there were, the luckier its build."""
    under_load: bool = False
    """Other programs took much of the CPU meanwhile, which inflates a speed-up."""
    time_ms: Duration | None = None
    default_time_ms: Duration | None = None
    trial_seconds: Duration | None = None
    engine_bytes: Bytes | None = None
    loss: dict[str, float] = {}
    loss_bound: dict[str, float] = {}
    """Empty for a route that needed none. Any other is held to its bound when it is checked."""


class DerivedEpsilon(Struct, frozen=True, omit_defaults=True):
    """The limits on relL2 that a sweep with no ε took from its default route."""

    epsilon: Epsilon
    outputs: dict[str, Epsilon] = {}
    indices: dict[str, Epsilon] = {}
    """The limits on top1, for the outputs that are indices."""


class _Document(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The file's keys."""

    format_version: int
    revision: int = 0
    """As in a cache's header."""
    route: str | None
    default_route: str | None
    settings: dict[str, Any]
    derived_epsilon: DerivedEpsilon | None = None
    regions: dict[str, str] = {}
    measured: Measured
    fingerprint: dict[str, str]


@dataclass(frozen=True)
class RouteFile:
    """A route, with all that is needed to check it again."""

    route: Route
    """Knobs that it does not name have their defaults. Its `changes` are those from `default`."""
    default: Route
    settings: Settings
    derived_epsilon: DerivedEpsilon | None
    measured: Measured
    fingerprint: dict[str, str]
    rules: Rules = field(default_factory=Rules)
    """Those under which it was measured."""
    regions: dict[str, str] = field(default_factory=dict)
    """The signature of each precision region that the route or the expression names, to find it after a new export."""

    @property
    def gate(self) -> Gate:
        stated = make_gate(self.settings, None, reduced_precision=False)
        derived = self.derived_epsilon
        if derived is None or self.settings.accuracy_threshold is not None:
            return stated
        own = {}
        for algorithm, limits in (("relL2", derived.outputs), ("top1", derived.indices)):
            for name, limit in limits.items():
                if rule_for(self.settings, name) is None:
                    own[name] = Limit(algorithm, limit)
        return replace(stated, epsilon=derived.epsilon, limits=own | stated.limits)


def with_driver(fingerprint: dict[str, str], driver: str | None) -> dict[str, str]:
    if driver:
        return fingerprint | {"driver": driver}
    return fingerprint


def save_route(history: History, space: Space, regions: Iterable[Region], path: Path) -> None:
    """`history` has a result with a winner."""
    result = _result_of_route(history)
    assert result.winner is not None
    winner = history.by_iter[result.winner]
    # Knobs that stayed at their defaults are left out: they may be hundreds, and nothing is lost when one goes.
    default = Route({name: value for name, value in space.baseline.items() if name not in space.choices})
    route = default.with_changes(winner.route.changes)
    settings = _portable(history.settings)
    named = {*route, *literal_names(settings.tune_build_routes or "")}
    recorded = RouteFile(
        route=route,
        default=default,
        settings=settings,
        derived_epsilon=_derived_epsilon(history.gate, settings),
        measured=_measured(history, result, winner),
        fingerprint=with_driver(history.header.fingerprint, history.header.driver),
        rules=history.rules,
        regions=signatures_of(named, regions),
    )
    write_route(recorded, path)


def _result_of_route(history: History) -> Result:
    """A speed-up that belongs to one lucky build is not the route's, so the default is recorded in its place."""
    result = history.result
    assert result
    if result.reproducible or history.default is None:
        return result
    time_ms = result.default_time_ms
    return Result(verdict="keep-default", winner=history.default.trial.iter, time_ms=time_ms, default_time_ms=time_ms)


def _derived_epsilon(gate: Gate, settings: Settings) -> DerivedEpsilon | None:
    if settings.accuracy_threshold is not None:
        return None
    stated = make_gate(settings, None, reduced_precision=False).limits
    outputs = {}
    indices = {}
    for name, limit in gate.limits.items():
        if name in stated:
            continue
        if limit.algorithm == "relL2":
            outputs[name] = limit.epsilon
        elif limit.algorithm == "top1":
            indices[name] = limit.epsilon
    return DerivedEpsilon(gate.epsilon, outputs, indices)


def write_route(recorded: RouteFile, path: Path) -> None:
    assert recorded.rules.are_current
    folder = _folder_of(path)
    document = _Document(
        format_version=FORMAT_VERSION,
        revision=REVISION,
        route=str(recorded.route),
        default_route=str(recorded.default),
        settings=write_settings(recorded.settings, lambda file: _relative(file, folder)),
        derived_epsilon=recorded.derived_epsilon,
        regions=recorded.regions,
        measured=recorded.measured,
        fingerprint=recorded.fingerprint,
    )
    write_text(path, _HEADING + yaml.safe_dump(to_plain(document), sort_keys=False, width=1 << 20))


def is_route_file(path: Path) -> bool:
    try:
        return {"formatversion", "route", "measured"} <= set(map(fold, read_yaml(path, "route file")))
    except TunerError:
        return False


def read_route(path: Path) -> RouteFile:
    with suppress(OSError):
        if path.is_file() and starts_with(path, HEADER_START):
            raise TunerError(f"{path} is a tuning cache. Continue it with --saveRoute FILE, and check that file.")
    plain = read_yaml(path, "route file")
    _check_version(path, plain)
    try:
        plain = _by_field(plain, _Document)
        for key, kind in (("measured", Measured), ("derived_epsilon", DerivedEpsilon)):
            if isinstance(plain.get(key), dict):
                plain[key] = _by_field(plain[key], kind)
        return _from_document(from_plain(plain, _Document), _folder_of(path))
    except (ValueError, RouteError, TunerError) as error:
        end = "" if str(error).endswith((".", "?")) else "."
        raise TunerError(f"The route file {path} cannot be used: {error}{end}") from None


def _check_version(path: Path, plain: dict[str, Any]) -> None:
    by_key = {fold(key): value for key, value in plain.items()}
    version = by_key.get(fold("format_version"))
    if not isinstance(version, str) or not _VERSION.fullmatch(version):
        raise TunerError(f"{path} is not a route file: it has no format_version. Write one with --saveRoute.")
    if int(version) > FORMAT_VERSION:
        raise TunerError(
            f"The route file {path} has format_version {version}, and this tuner reads up to {FORMAT_VERSION}. "
            "Upgrade the tuner."
        )


def _by_field(plain: dict[str, Any], kind: type[Struct]) -> dict[str, Any]:
    """Letter case does not count. A key that was ignored could hide a mistyped figure, so none is."""
    fields = {fold(name): name for name in kind.__struct_fields__}
    found: dict[str, Any] = {}
    for key, value in plain.items():
        name = fields.get(fold(key))
        if name is None:
            raise TunerError(f"it has the unknown key {key!r}.{suggestion(key, fields.values()) or ' Remove it.'}")
        if name in found:
            raise TunerError(f"the key {name!r} appears twice. Keep one")
        found[name] = value
        if name == "verdict" and isinstance(value, str):
            found[name] = value.lower()
    return found


def _from_document(document: _Document, folder: Path) -> RouteFile:
    settings = read_settings(upgrade_settings(document, document.settings), folder)
    unset = Settings()
    for name in _LEFT_OUT:
        if getattr(settings, name) != getattr(unset, name):
            raise TunerError(f"a check has no use for {FLAGS[name].name}. Remove it")
    if kind_of(settings) is None:
        raise TunerError("its settings name no model or workload")
    if (document.measured.verdict == "faster") != (document.measured.speedup is not None):
        raise TunerError("`measured` must have a speedup if its verdict is faster, and only then")
    check_combination(settings)
    default = Route.parse(document.default_route or "")
    route = default.derive(document.route or "")
    return RouteFile(
        route,
        default,
        settings,
        document.derived_epsilon,
        document.measured,
        document.fingerprint,
        rules_of(document),
        document.regions,
    )


def _portable(settings: Settings) -> Settings:
    unset: dict[str, Any] = {name: getattr(Settings(), name) for name in _LEFT_OUT}
    return replace(settings, **unset)


def _measured(history: History, result: Result, winner: Entry) -> Measured:
    assert result.verdict != "failed" and result.verdict != "loaded"
    trial = winner.trial
    losses = history.loss(winner) or {}
    bound = history.bound(winner)
    measured = Measured(
        verdict=result.verdict,
        contenders=_contenders(history, winner),
        time_ms=result.time_ms and rounded(result.time_ms),
        default_time_ms=result.default_time_ms and rounded(result.default_time_ms),
        trial_seconds=trial.trial_time and round(trial.trial_time, 2),
        engine_bytes=trial.engine_bytes,
        loss={name: rounded(loss) for name, loss in losses.items()},
        loss_bound=limits_by_output(history.gate, bound) if bound else {},
    )
    confirmed = result.confirmed
    if result.verdict != "faster" or confirmed is None:
        return measured
    low, high = confirmed.interval
    return structs.replace(
        measured,
        speedup=rounded(confirmed.speedup),
        interval=(rounded(low), rounded(high)),
        error=round(confirmed.error, 5),
        under_load=result.under_load,
    )


def _contenders(history: History, winner: Entry) -> int:
    if not winner.route.changes:
        return 1
    close = set()
    for entry in history.entries.values():
        if entry.ratio <= _CLOSE * winner.ratio and history.passes(entry):
            close.add(entry.trial.identity)
    return max(1, len(close))


def rounded(value: float) -> float:
    """As a route file holds a figure."""
    return float(f"{value:.5g}")


def _folder_of(path: Path) -> Path:
    return Path(os.path.realpath(path)).parent


def _relative(file: Path, folder: Path) -> str:
    """The spelling that climbs least, so that a linked folder inside a checkout stays inside it."""
    spellings = (os.path.relpath(each, folder) for each in (file, file.parent.resolve() / file.name))
    text = min(spellings, key=lambda each: Path(each).parts.count(".."))
    return f"./{text}" if text.startswith("~") else text
