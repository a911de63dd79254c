"""Who may win: applies ε to recorded losses. Needs no tensors, so a report can apply another ε later."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.core.errors import TunerError
from tuner.data.accuracy.result import Accuracy, Answers
from tuner.data.accuracy.rules import (
    algorithm_of,
    check_settings,
    general_algorithm,
    ignored_outputs,
    own_rules,
    rule_for,
)
from tuner.data.accuracy.table import ELEMENTWISE, LOSSES, MEAN, OUTPUT_KINDS, SLICE_LOSS, WORST
from tuner.data.names import best_match, matches
from tuner.data.options import DataOptions, OutputRule

__all__ = ["Gate", "Limit", "check_settings", "make_gate"]

CUSTOM = "custom"
FLOOR, REDUCED_PRECISION_FLOOR = 1e-4, 5e-3
INDEX_FLOOR, REDUCED_PRECISION_INDEX_FLOOR = 0.01, 0.05
MAX_GUARDED_LOSS = 0.5
"""For an output to which the sweep's loss does not apply. Zeros score 1, and unrelated values more."""
_TIMES_THE_DEFAULT, _REDUCED_PRECISION_TIMES = 2, 5
_WORST_USABLE_DEFAULT, _WORST_USABLE_INDICES = 0.1, 0.75
_FUNCTION_KEY = "(accuracyFunction)"
_MAX_DESCRIBED = 4


@dataclass(frozen=True)
class Limit:
    """A loss and its ε."""

    algorithm: str
    epsilon: float


class Judged(NamedTuple):
    """One loss, and what it is held to."""

    name: str
    algorithm: str
    over: str
    loss: float | None
    """None where it was not recorded."""
    epsilon: float
    is_guard: bool = False

    @property
    def share(self) -> float:
        return _share(math.nan if self.loss is None else self.loss, self.epsilon)


@dataclass(frozen=True)
class Gate:
    """The accuracy rule of a sweep."""

    algorithm: str
    """`custom` for the user's function."""
    epsilon: float
    limits: dict[str, Limit] = field(default_factory=dict)
    """For the outputs that have their own. Here and in `ignored`, a name may hold wildcards."""
    ignored: tuple[str, ...] = ()
    over: str | None = None
    """None leaves it to each loss."""

    def passes(self, accuracy: Accuracy) -> bool:
        return self.share(accuracy) <= 1

    def share(self, accuracy: Accuracy) -> float:
        """The worst loss as a share of its ε: at most 1 exactly when it passes."""
        if accuracy.fault is not None:
            return math.inf
        return max((each.share for each in self._counted(accuracy)), default=0.0)

    def fails_a_guard(self, accuracy: Accuracy) -> bool:
        """Whether an output that the loss does not judge is garbage, which no finite ε admits."""
        return self.algorithm not in ELEMENTWISE and any(each.is_guard for each in self._counted(accuracy))

    def loss(self, accuracy: Accuracy) -> dict[str, float]:
        """A loss that was not recorded is NaN."""
        return {each.name: math.nan if each.loss is None else each.loss for each in self._counted(accuracy)}

    def why(self, accuracy: Accuracy) -> str | None:
        if self.passes(accuracy) or accuracy.fault is not None:
            return accuracy.fault
        name, algorithm, over, loss, epsilon, is_guard = max(self._counted(accuracy), key=lambda each: each.share)
        what = "accuracy function's loss" if algorithm == CUSTOM else f"{algorithm} loss of {name!r}"
        what = f"the {what}" if is_guard or over == _usual_over(algorithm) else f"the {over} {what}"
        if loss is None:
            return f"{what} was not recorded"
        if math.isnan(loss):
            return f"{what} is not a number, which fails under any ε"
        shown = f"{loss:.3g}" if float(f"{loss:.3g}") > float(f"{epsilon:g}") else repr(loss)
        if is_guard:
            return f"{what} is {shown}, above the {epsilon:g} allowed where {self.algorithm} does not apply"
        answers = accuracy.answers.get(name)
        if answers and (algorithm, over) == ("top1", MEAN) and not math.isclose(loss * answers.count, answers.changed):
            what += ", averaged over samples,"
        reason = f"{what} is {shown}, above ε = {epsilon:g}"
        return f"{_story(algorithm, answers)} ({reason})" if answers and algorithm in ("top1", "drop") else reason

    def unrecorded(self, accuracy: Accuracy) -> str | None:
        """Where the rule needs a loss that `accuracy` lacks, a message that says why and what to do."""
        lacking = next((each for each in self.judged(accuracy) if each.loss is None), None)
        if lacking is None:
            return None
        if lacking.algorithm == CUSTOM and accuracy.custom is None:
            return "The accuracy function's loss was not recorded. Start a new sweep to use it."
        if not accuracy.samples:
            return (
                f"This cache holds only each output's worst {', '.join(ELEMENTWISE)}, and not the {lacking.over} "
                f"{lacking.algorithm} loss. Judge it by one of those, or start a new sweep."
            )
        which = "no output is" if self._rule(lacking.name) is None else f"the output {lacking.name!r} is not"
        return (
            f"The {lacking.algorithm} loss does not apply, as {which} {OUTPUT_KINDS[LOSSES[lacking.algorithm].reads]}. "
            "Choose another --accuracyAlgorithm."
        )

    def describe(self) -> str:
        general = Limit(self.algorithm, self.epsilon)
        own = [(name, limit) for name, limit in self.limits.items() if limit != general]
        parts = [f"{name}: {limit.algorithm} ≤ {limit.epsilon:g}" for name, limit in own]
        parts += [f"{name}: ignored" for name in self.ignored]
        if len(parts) > _MAX_DESCRIBED:
            parts[_MAX_DESCRIBED:] = [f"{len(parts) - _MAX_DESCRIBED} more"]
        over = "" if self.over in (None, _usual_over(self.algorithm)) else f"{self.over} "
        return f"{over}{self.algorithm} ≤ {self.epsilon:g}" + (f" ({'; '.join(parts)})" if parts else "")

    def judged(self, accuracy: Accuracy) -> Iterator[Judged]:
        """Everything that can fail."""
        rules = {name: rule for name in accuracy.losses if (rule := self._rule(name)) not in self.ignored}
        is_recorded = any(self.algorithm in accuracy.losses[name] for name in rules)
        for name, rule in rules.items():
            if rule is None and self.algorithm == CUSTOM:
                continue
            limit = Limit(self.algorithm, self.epsilon) if rule is None else self.limits[rule]
            algorithm, losses = limit.algorithm, accuracy.losses[name]
            if algorithm == self.algorithm and algorithm not in losses and is_recorded:
                if algorithm == "drop" and "top1" in losses:
                    algorithm = "top1"
                elif rule is not None:
                    algorithm = "relL2"
                else:
                    guard = next((key for key in (SLICE_LOSS, "top1") if key in losses), "relL2")
                    allowed = math.inf if self.epsilon == math.inf else MAX_GUARDED_LOSS
                    over = _usual_over(guard)
                    yield Judged(name, guard, over, accuracy.loss(name, guard, over), allowed, is_guard=True)
                    continue
            over = self.over or _usual_over(algorithm)
            yield Judged(name, algorithm, over, accuracy.loss(name, algorithm, over), limit.epsilon)
        if self.algorithm == CUSTOM:
            key, over = _FUNCTION_KEY, self.over or WORST
            while key in accuracy.losses:
                key = f"({key})"
            yield Judged(key, CUSTOM, over, accuracy.custom_loss(over), self.epsilon)

    def _counted(self, accuracy: Accuracy) -> Iterator[Judged]:
        """A guard is in other units than ε, so it shows only when it fails."""
        return (each for each in self.judged(accuracy) if not each.is_guard or each.share > 1)

    def _rule(self, output: str) -> str | None:
        return output if output in self.limits else best_match((*self.limits, *self.ignored), output)


def _usual_over(algorithm: str) -> str:
    return LOSSES[algorithm].over if algorithm in LOSSES else WORST


def _story(algorithm: str, answers: Answers) -> str:
    named = [*map(str, answers.first_samples)]
    if more := answers.changed_samples - len(named):
        named.append(f"{more} more")
    where = " and ".join(filter(None, (", ".join(named[:-1]), *named[-1:])))
    story = f"{answers.changed} of {answers.count} answers changed: sample{'s' * (len(named) > 1)} {where}"
    if algorithm == "drop":
        return f"right answers went from {answers.right_in_reference} to {answers.right} of {answers.labelled}; {story}"
    return story


def _share(loss: float, epsilon: float) -> float:
    if loss <= epsilon:
        return loss / epsilon if loss > 0 and epsilon < math.inf else 0.0
    if math.isnan(loss) or epsilon == 0:
        return math.inf
    return max(loss / epsilon, math.nextafter(1, 2))


def make_gate(settings: DataOptions, default: Accuracy | None, reduced_precision: bool) -> Gate:
    """`default` is the default route's accuracy on every sample, or None if it did not run."""
    epsilon, ignored = settings.accuracy_threshold, ignored_outputs(settings)
    floor = REDUCED_PRECISION_FLOOR if reduced_precision else FLOOR
    shared = floor if epsilon is None else epsilon
    limits = {
        rule.name: Limit(_own_algorithm(rule, settings, default), shared if rule.threshold is None else rule.threshold)
        for rule in own_rules(settings)
    }
    if epsilon is not None:
        algorithm = CUSTOM if settings.accuracy_function else general_algorithm(settings)
        return Gate(algorithm, epsilon, limits, ignored, settings.accuracy_over)
    if default is None:
        return Gate("relL2", floor, limits, ignored)
    # Each output is held to the default's loss on that output, so that a noisy one does not loosen the rest.
    allowed = {
        name: _as_good_as(default, name, reduced_precision)
        for name in default.losses
        if rule_for(settings, name) is None
    }
    general = Limit("relL2", max((own.epsilon for own in allowed.values() if own.algorithm == "relL2"), default=floor))
    return Gate(
        "relL2", general.epsilon, limits | {name: own for name, own in allowed.items() if own != general}, ignored
    )


def _own_algorithm(rule: OutputRule, settings: DataOptions, default: Accuracy | None) -> str:
    """A rule that gives only an ε, to outputs that the sweep's loss cannot judge, means relL2."""
    algorithm = algorithm_of(rule, settings)
    if rule.algorithm or algorithm in (*ELEMENTWISE, "drop") or default is None or not default.samples:
        return algorithm
    applies = any(algorithm in losses for name, losses in default.losses.items() if matches(rule.name, name))
    return algorithm if applies else "relL2"


def _as_good_as(default: Accuracy, name: str, reduced_precision: bool) -> Limit:
    is_index = name in default.indices
    algorithm = "top1" if is_index else "relL2"
    own = default.loss(name, algorithm, _usual_over(algorithm))
    own = 0.0 if own is None or math.isnan(own) else own
    if own > (_WORST_USABLE_INDICES if is_index else _WORST_USABLE_DEFAULT):
        raise TunerError(
            f"The default route's output {name!r} is far from the reference ({algorithm} {own:.3g}), so 'as good as "
            "the default' means nothing. Check the references, or give --accuracyAlgorithm and --accuracyThreshold. "
            "For --loadEngine, give the --loadInputs and the ε that the engine was tuned with."
        )
    # Sound fp16 builds of one model have been seen at 3.5 times the default's loss. An older cache keeps its old rule.
    times = _REDUCED_PRECISION_TIMES if reduced_precision and default.samples else _TIMES_THE_DEFAULT
    if is_index:
        floor, ceiling = REDUCED_PRECISION_INDEX_FLOOR if reduced_precision else INDEX_FLOOR, (1 + own) / 2
    else:
        floor = REDUCED_PRECISION_FLOOR if reduced_precision else FLOOR
        ceiling = max(_WORST_USABLE_DEFAULT, _TIMES_THE_DEFAULT * own)
    return Limit(algorithm, max(floor, min(times * own, ceiling)))
