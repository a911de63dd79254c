"""The loss and ε of each output, for a search of precisions that was given none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from tuner.data.accuracy.rules import rule_for
from tuner.data.accuracy.table import KINDS, Limit
from tuner.data.names import brief_names
from tuner.data.options import DataOptions, OutputRule

Options = TypeVar("Options", bound=DataOptions)


def with_default_losses(settings: Options, kinds: Mapping[str, str]) -> Options:
    """The settings as if the user had typed the defaults, so that a cache and a route file state them."""
    by_kind = _outputs_by_kind(settings, kinds)
    if not by_kind:
        return settings
    general = KINDS[next(iter(by_kind))].default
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


def default_losses_note(settings: DataOptions, kinds: Mapping[str, str]) -> str | None:
    """Says what `with_default_losses` chooses, if anything."""
    choices = []
    for kind, names in _outputs_by_kind(settings, kinds).items():
        choices.append(f"{brief_names(names)} ({KINDS[kind].in_words}) to {describe_limit(KINDS[kind].default)}")
    if not choices:
        return None
    return (
        f"No loss was given, so routes hold {'; '.join(choices)}. To change that, give --accuracyAlgorithm and "
        "--accuracyThreshold, or a rule for each output under `outputs` in --config."
    )


def describe_limit(limit: Limit) -> str:
    return f"{limit.algorithm} ≤ {limit.epsilon:g}"


def _outputs_by_kind(settings: DataOptions, kinds: Mapping[str, str]) -> dict[str, list[str]]:
    """Those that need a default, in the order of `KINDS`."""
    if not settings.tune_precision or settings.accuracy_threshold is not None:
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
