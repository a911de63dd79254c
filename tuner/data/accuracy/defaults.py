"""The loss and ε of each output, for a search of precisions that was given none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tuner.data.accuracy.rules import is_ignored, rule_for
from tuner.data.accuracy.table import KINDS, Limit, default_limits
from tuner.data.names import brief_names
from tuner.data.options import DataOptions, OutputRule

Options = TypeVar("Options", bound=DataOptions)


def with_default_losses(settings: Options, kinds: Mapping[str, str]) -> Options:
    """The settings as if the user had typed the defaults, so that a cache and a route file state them."""
    if not _needs_defaults(settings):
        return settings
    if settings.accuracy_algorithm:
        return replace(settings, accuracy_threshold=_limit_for(settings.accuracy_algorithm, kinds).epsilon)
    by_kind = _outputs_by_kind(settings, kinds)
    general = _general_limit(settings, kinds)
    rules = []
    for rule in settings.outputs:
        rules.append(_with_algorithm(rule, kinds))
    for kind, names in by_kind.items():
        limit = KINDS[kind].default
        # The gate holds answers to their limit anyway. As a rule, it would also take the samples to bound a rate.
        if limit != general and kind != "answers":
            rules += [OutputRule(name, limit.algorithm, limit.epsilon) for name in names]
    return replace(
        settings, accuracy_algorithm=general.algorithm, accuracy_threshold=general.epsilon, outputs=tuple(rules)
    )


def is_completion_of(stored: Sequence[OutputRule], typed: Sequence[OutputRule]) -> bool:
    """Whether `with_default_losses` could have made the stored rules from the typed ones."""
    if len(stored) < len(typed):
        return False
    for kept, rule in zip(stored, typed, strict=False):
        if kept != replace(rule, algorithm=rule.algorithm or kept.algorithm):
            return False
    return True


def default_losses_note(settings: DataOptions, kinds: Mapping[str, str]) -> str | None:
    """Says what `with_default_losses` chooses, if anything."""
    if _needs_defaults(settings) and settings.accuracy_algorithm:
        limit = describe_limit(_limit_for(settings.accuracy_algorithm, kinds))
        return f"No ε was given, so routes must keep {limit}. To change that, give --accuracyThreshold."
    choices = []
    for kind, names in _outputs_by_kind(settings, kinds).items():
        choices.append(f"{brief_names(names)} ({KINDS[kind].in_words}) within {describe_limit(KINDS[kind].default)}")
    if not choices:
        return None
    return (
        f"No loss was given, so routes must keep {'; '.join(choices)}. To change that, give --accuracyAlgorithm and "
        "--accuracyThreshold, or a rule for each output under `outputs` in --config."
    )


def describe_limit(limit: Limit) -> str:
    return f"{limit.algorithm} ≤ {limit.epsilon:g}"


def _needs_defaults(settings: DataOptions) -> bool:
    return settings.tune_precision and settings.accuracy_threshold is None


def _limit_for(algorithm: str, kinds: Mapping[str, str]) -> Limit:
    """The tightest that suits some output, or else any."""
    limits = default_limits(algorithm)
    suited = [limit for kind, limit in limits.items() if kind in kinds.values()]
    return min(suited or limits.values(), key=lambda limit: limit.epsilon)


def _general_limit(settings: DataOptions, kinds: Mapping[str, str]) -> Limit:
    """Even where every output has a rule of its own, caches need one that lets their precision change."""
    present = set(_outputs_by_kind(settings, kinds))
    if not present:
        present = {kind for name, kind in kinds.items() if not is_ignored(settings, name)}
    for key, kind in KINDS.items():
        if key in present:
            return kind.default
    return KINDS["numbers"].default


def _outputs_by_kind(settings: DataOptions, kinds: Mapping[str, str]) -> dict[str, list[str]]:
    """Those that need a default, in the order of `KINDS`."""
    if not _needs_defaults(settings):
        return {}
    by_kind = {}
    for kind in KINDS:
        names = [name for name in kinds if kinds[name] == kind and rule_for(settings, name) is None]
        if names:
            by_kind[kind] = names
    return by_kind


def _with_algorithm(rule: OutputRule, kinds: Mapping[str, str]) -> OutputRule:
    """A rule that gives one output just an ε limits the loss that suits that output."""
    if rule.threshold is None or rule.algorithm or rule.name not in kinds:
        return rule
    return replace(rule, algorithm=KINDS[kinds[rule.name]].default.algorithm)
