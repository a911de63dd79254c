"""Who may win: applies ε to recorded losses. Needs no tensors, so a report can apply another ε later."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from tuner.core.errors import TunerError
from tuner.data.accuracy.judged import CUSTOM, Judged, why_it_fails
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.rules import (
    algorithm_of,
    check_settings,
    general_algorithm,
    ignored_outputs,
    own_rules,
    rule_for,
)
from tuner.data.accuracy.table import (
    ELEMENTWISE,
    KINDS,
    LOSSES,
    READS_IN_WORDS,
    RELATIVE,
    SLICE_LOSS,
    Limit,
    usual_over,
)
from tuner.data.names import best_match, matches
from tuner.data.options import DataOptions, OutputRule

__all__ = ["CUSTOM", "Gate", "Judged", "Limit", "check_settings", "make_gate"]

FLOOR = 1e-4
"""With no ε, a relL2 up to this always passes. Reordering float32 sums gives about 1e-6."""
REDUCED_PRECISION_FLOOR = 5e-3
"""Ten rounding errors of float16 or TF32, whose unit is 4.9e-4."""
INDEX_FLOOR, REDUCED_PRECISION_INDEX_FLOOR = 0.01, 0.05
"""The same for the share of indices that change, as a near tie lets any rounding error change one."""
MAX_GUARDED_LOSS = 0.5
"""For a cache, or any output whose kind is not recorded. Zeros score 1, and unrelated values more."""
_TIMES_THE_DEFAULT = 2
"""Two builds that round independently are about 1.4 times as far apart as either is from the truth."""
_REDUCED_PRECISION_TIMES = 5
"""Sound fp16 builds of one model have been seen at 3.5 times the default's loss."""
_WORST_USABLE_DEFAULT, _WORST_USABLE_INDICES = 0.1, 0.75
"""Beyond these, rounding does not explain the default's loss: the references or the inputs are wrong."""
_FUNCTION_KEY = "(accuracyFunction)"
_MAX_DESCRIBED = 4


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

    @property
    def loss_label(self) -> str:
        """Such as 'mean kl loss'."""
        return f"{self.over or usual_over(self.algorithm)} {self.algorithm} loss"

    def passes(self, accuracy: Accuracy) -> bool:
        return not accuracy.not_run and self.share(accuracy) <= 1

    def share(self, accuracy: Accuracy) -> float:
        """The worst loss as a share of its ε: at most 1 exactly when a whole check passes."""
        if accuracy.fault is not None:
            return math.inf
        return max((each.share for each in self._counted(accuracy)), default=0.0)

    def fails_a_guard(self, accuracy: Accuracy) -> bool:
        """Whether an output misses a limit that does not follow ε, so that no finite ε admits the route."""
        return any(each.is_guard for each in self._counted(accuracy))

    def loss(self, accuracy: Accuracy) -> dict[str, float]:
        """For each output, the loss that is closest to failing. One that was not recorded is NaN."""
        closest: dict[str, Judged] = {}
        for each in self._counted(accuracy):
            if each.name not in closest or each.is_worse_than(closest[each.name]):
                closest[each.name] = each
        return {name: each.loss_or_nan for name, each in closest.items()}

    def why(self, accuracy: Accuracy) -> str | None:
        if accuracy.fault is not None:
            return accuracy.fault
        if self.passes(accuracy):
            return None
        stopped = f"its check was stopped after {accuracy.samples} of {accuracy.samples + accuracy.not_run} samples"
        if self.share(accuracy) <= 1:
            return f"{stopped}, under another rule"
        worst = max(self._counted(accuracy), key=lambda each: each.share)
        reason = why_it_fails(worst, accuracy, self.algorithm)
        if accuracy.not_run:
            return f"{reason}; {stopped}"
        return reason

    def unrecorded(self, accuracy: Accuracy) -> str | None:
        """Where the rule needs a loss that `accuracy` lacks, a message that says why and what to do."""
        lacking = [each for each in self.judged(accuracy) if each.loss is None]
        if not lacking:
            return None
        first = lacking[0]
        if first.algorithm == CUSTOM and accuracy.custom is None:
            return "The accuracy function's loss was not recorded. Start a new sweep to use it."
        if not accuracy.samples:
            return (
                f"This cache holds only each output's worst {', '.join(ELEMENTWISE)}, and not the {first.over} "
                f"{first.algorithm} loss. Judge it by one of those, or start a new sweep."
            )
        subject = "no output is"
        if self._rule(first.name) is not None:
            subject = f"the output {first.name!r} is not"
        needed = READS_IN_WORDS[LOSSES[first.algorithm].reads]
        advice = _loss_to_use([each.name for each in lacking], accuracy)
        return f"The {first.algorithm} loss does not apply, as {subject} {needed}. {advice}"

    def describe(self) -> str:
        exceptions = []
        for name, limit in self.limits.items():
            if limit != Limit(self.algorithm, self.epsilon):
                exceptions.append(f"{name}: {limit.algorithm} ≤ {limit.epsilon:g}")
        for name in self.ignored:
            exceptions.append(f"{name}: ignored")
        if len(exceptions) > _MAX_DESCRIBED:
            exceptions[_MAX_DESCRIBED:] = [f"{len(exceptions) - _MAX_DESCRIBED} more"]
        text = f"{self.algorithm} ≤ {self.epsilon:g}"
        if self.over not in (None, usual_over(self.algorithm)):
            text = f"{self.over} {text}"
        if exceptions:
            text += f" ({'; '.join(exceptions)})"
        return text

    def judged(self, accuracy: Accuracy) -> Iterator[Judged]:
        """Everything that can fail. An output comes again where its samples were also run in batches."""
        yield from self._judged(accuracy)
        if accuracy.batched is not None:
            for each in self._judged(accuracy.batched):
                yield each._replace(is_batched=True)

    def _judged(self, accuracy: Accuracy) -> Iterator[Judged]:
        names = [name for name in accuracy.losses if self._rule(name) not in self.ignored]
        applies_to_some = any(self.algorithm in accuracy.losses[name] for name in names)
        for name in names:
            yield from self._judged_output(name, accuracy, applies_to_some)
        if self.algorithm == CUSTOM:
            key = _FUNCTION_KEY
            while key in accuracy.losses:
                key = f"({key})"
            over = self.over or usual_over(CUSTOM)
            yield Judged(key, CUSTOM, over, accuracy.custom_loss(over), self.epsilon)

    def _judged_output(self, name: str, accuracy: Accuracy, applies_to_some: bool) -> Iterator[Judged]:
        rule = self._rule(name)
        if rule is None and self.algorithm == CUSTOM:
            return
        limit = Limit(self.algorithm, self.epsilon) if rule is None else self.limits[rule]
        algorithm, recorded = limit.algorithm, accuracy.losses[name]
        is_for_other_outputs = applies_to_some and algorithm == self.algorithm and algorithm not in recorded
        if is_for_other_outputs:
            if algorithm == "drop" and "top1" in recorded:
                algorithm = "top1"
            elif rule is not None:
                algorithm = "relL2"
            else:
                yield self._guard(name, accuracy)
                return
        over = self.over or usual_over(algorithm)
        yield Judged(name, algorithm, over, accuracy.loss(name, algorithm, over), limit.epsilon)
        # Token 5,001 in place of 5,000 is a wrong answer, and hardly a different vector.
        is_index = name in accuracy.indices and accuracy.kinds.get(name) == "answers"
        if is_index and rule is None and algorithm in RELATIVE:
            yield self._guard(name, accuracy)

    def _guard(self, name: str, accuracy: Accuracy) -> Judged:
        """The limit of an output that the sweep's loss cannot judge."""
        recorded = accuracy.losses[name]
        if accuracy.kinds.get(name) in KINDS:
            limit = KINDS[accuracy.kinds[name]].default
        elif SLICE_LOSS in recorded:
            limit = Limit(SLICE_LOSS, MAX_GUARDED_LOSS)
        elif "top1" in recorded:
            limit = Limit("top1", MAX_GUARDED_LOSS)
        else:
            limit = Limit("relL2", MAX_GUARDED_LOSS)
        over = usual_over(limit.algorithm)
        epsilon = math.inf if self.epsilon == math.inf else limit.epsilon
        return Judged(name, limit.algorithm, over, accuracy.loss(name, limit.algorithm, over), epsilon, is_guard=True)

    def _counted(self, accuracy: Accuracy) -> Iterator[Judged]:
        """A guard is in other units than ε, so it shows only when it fails."""
        for each in self.judged(accuracy):
            if not each.is_guard or each.share > 1:
                yield each

    def _rule(self, output: str) -> str | None:
        if output in self.limits:
            return output
        return best_match((*self.limits, *self.ignored), output)


def _loss_to_use(names: list[str], accuracy: Accuracy) -> str:
    for key, kind in KINDS.items():
        for name in names:
            if accuracy.kinds.get(name) == key:
                return f"{name!r} holds {kind.in_words}. Use --accuracyAlgorithm {kind.default.algorithm}."
    return "Choose another --accuracyAlgorithm."


def make_gate(settings: DataOptions, default: Accuracy | None, reduced_precision: bool) -> Gate:
    """`default` is the default route's accuracy on every sample, or None if it did not run."""
    floor = REDUCED_PRECISION_FLOOR if reduced_precision else FLOOR
    epsilon = floor if settings.accuracy_threshold is None else settings.accuracy_threshold
    ignored = ignored_outputs(settings)
    limits = {}
    for rule in own_rules(settings):
        own_epsilon = epsilon if rule.threshold is None else rule.threshold
        limits[rule.name] = Limit(_own_algorithm(rule, settings, default), own_epsilon)
    if settings.accuracy_threshold is not None:
        algorithm = CUSTOM if settings.accuracy_function else general_algorithm(settings)
        return Gate(algorithm, epsilon, limits, ignored, settings.accuracy_over)
    if default is None:
        return Gate("relL2", floor, limits, ignored)
    # Each output is held to the default's loss on that output, so that a noisy one does not loosen the rest.
    derived = {}
    for name in default.losses:
        if rule_for(settings, name) is None:
            derived[name] = _limit_without_epsilon(settings, default, name, reduced_precision)
    epsilon = max((limit.epsilon for limit in derived.values() if limit.algorithm == "relL2"), default=floor)
    for name, limit in derived.items():
        if limit != Limit("relL2", epsilon):
            limits[name] = limit
    return Gate("relL2", epsilon, limits, ignored)


def _own_algorithm(rule: OutputRule, settings: DataOptions, default: Accuracy | None) -> str:
    """A rule that gives only an ε, to outputs that the sweep's loss cannot judge, means relL2."""
    algorithm = algorithm_of(rule, settings)
    if rule.algorithm or algorithm in (*ELEMENTWISE, "drop"):
        return algorithm
    if default is None or not default.samples:
        return algorithm
    for name, recorded in default.losses.items():
        if matches(rule.name, name) and algorithm in recorded:
            return algorithm
    return "relL2"


def _limit_without_epsilon(settings: DataOptions, default: Accuracy, name: str, reduced_precision: bool) -> Limit:
    """About as good as the default route."""
    if name in default.indices:
        algorithm, usable = "top1", _WORST_USABLE_INDICES
        floor = REDUCED_PRECISION_INDEX_FLOOR if reduced_precision else INDEX_FLOOR
    else:
        algorithm, usable = "relL2", _WORST_USABLE_DEFAULT
        floor = REDUCED_PRECISION_FLOOR if reduced_precision else FLOOR
    own = default.loss(name, algorithm, usual_over(algorithm))
    # A loaded engine stands where the default would, and must not set its own limit.
    if settings.load_engine or own is None or math.isnan(own):
        return Limit(algorithm, floor)
    if own > usable:
        raise TunerError(
            f"The default route's output {name!r} is far from the reference ({algorithm} {own:.3g}), so 'as good as "
            "the default' means nothing. Check the references, or give --accuracyAlgorithm and --accuracyThreshold."
        )
    times = _TIMES_THE_DEFAULT
    # A cache that does not count its samples keeps the rule that it was written under.
    if reduced_precision and default.samples:
        times = _REDUCED_PRECISION_TIMES
    if name in default.indices:
        ceiling = (1 + own) / 2
    else:
        ceiling = max(_WORST_USABLE_DEFAULT, _TIMES_THE_DEFAULT * own)
    return Limit(algorithm, max(floor, min(times * own, ceiling)))
