"""Who may win: applies ε to recorded losses. Needs no tensors, so a report can apply another ε later."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from tuner.core.errors import TunerError
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.rules import TRTEXEC_ALGORITHM, algorithm_of, check_settings, ignored_outputs, own_rules
from tuner.data.options import DataOptions

__all__ = ["Gate", "Limit", "check_settings", "make_gate"]

CUSTOM = "custom"
FLOOR, REDUCED_PRECISION_FLOOR = 1e-4, 5e-3
_TIMES_THE_DEFAULT = 2
_WORST_USABLE_DEFAULT = 0.1
_FUNCTION_KEY = "(accuracyFunction)"
_MAX_DESCRIBED = 4


@dataclass(frozen=True)
class Limit:
    """A loss and its ε."""

    algorithm: str
    epsilon: float


@dataclass(frozen=True)
class Gate:
    """The accuracy rule of a sweep."""

    algorithm: str
    """`custom` for the user's function."""
    epsilon: float
    limits: dict[str, Limit] = field(default_factory=dict)
    """For the outputs that have their own."""
    ignored: tuple[str, ...] = ()

    def passes(self, accuracy: Accuracy) -> bool:
        return accuracy.fault is None and all(loss <= epsilon for _, _, loss, epsilon in self._judged(accuracy))

    def share(self, accuracy: Accuracy) -> float:
        """The worst loss as a share of its ε: at most 1 exactly when it passes."""
        if accuracy.fault is not None:
            return math.inf
        return max((_share(loss, epsilon) for _, _, loss, epsilon in self._judged(accuracy)), default=0.0)

    def loss(self, accuracy: Accuracy) -> dict[str, float]:
        return {name: loss for name, _, loss, _ in self._judged(accuracy)}

    def why(self, accuracy: Accuracy) -> str | None:
        if self.passes(accuracy) or accuracy.fault is not None:
            return accuracy.fault
        name, algorithm, loss, epsilon = max(self._judged(accuracy), key=lambda item: _share(*item[2:]))
        what = "the accuracy function's loss" if algorithm == CUSTOM else f"the {algorithm} loss of {name!r}"
        if math.isnan(loss):
            return f"{what} is not a number, which fails under any ε"
        shown = f"{loss:.3g}" if float(f"{loss:.3g}") > float(f"{epsilon:g}") else repr(loss)
        return f"{what} is {shown}, above ε = {epsilon:g}"

    def describe(self) -> str:
        general = Limit(self.algorithm, self.epsilon)
        own = [(name, limit) for name, limit in self.limits.items() if limit != general]
        parts = [f"{name}: {limit.algorithm} ≤ {limit.epsilon:g}" for name, limit in own]
        parts += [f"{name}: ignored" for name in self.ignored]
        if len(parts) > _MAX_DESCRIBED:
            parts[_MAX_DESCRIBED:] = [f"{len(parts) - _MAX_DESCRIBED} more"]
        return f"{self.algorithm} ≤ {self.epsilon:g}" + (f" ({'; '.join(parts)})" if parts else "")

    def _judged(self, accuracy: Accuracy) -> Iterator[tuple[str, str, float, float]]:
        """The name, algorithm, loss and ε of everything that counts. A loss that was not recorded is NaN."""
        for name, losses in accuracy.losses.items():
            limit = self.limits.get(name)
            if limit is not None:
                yield name, limit.algorithm, losses.get(limit.algorithm, math.nan), limit.epsilon
            elif self.algorithm != CUSTOM and name not in self.ignored:
                yield name, self.algorithm, losses.get(self.algorithm, math.nan), self.epsilon
        if self.algorithm == CUSTOM:
            key = _FUNCTION_KEY
            while key in accuracy.losses:
                key = f"({key})"
            yield key, CUSTOM, math.nan if accuracy.custom is None else accuracy.custom, self.epsilon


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
        rule.name: Limit(algorithm_of(rule, settings), shared if rule.threshold is None else rule.threshold)
        for rule in own_rules(settings)
    }
    if epsilon is not None:
        algorithm = CUSTOM if settings.accuracy_function else settings.accuracy_algorithm or TRTEXEC_ALGORITHM
        return Gate(algorithm, epsilon, limits, ignored)
    # Each output is held to the default's loss on that output, so that a noisy one does not loosen the rest.
    allowed = {
        name: _as_good_as(name, losses.get("relL2", math.nan), floor)
        for name, losses in (default.losses if default else {}).items()
        if name not in limits and name not in ignored
    }
    loosest = max(allowed.values(), default=floor)
    stricter = {name: Limit("relL2", own) for name, own in allowed.items() if own < loosest}
    return Gate("relL2", loosest, limits | stricter, ignored)


def _as_good_as(name: str, own: float, floor: float) -> float:
    if own > _WORST_USABLE_DEFAULT:
        raise TunerError(
            f"The default route's output {name!r} is far from the reference (relL2 {own:.3g}), so 'as good as the "
            "default' means nothing. Check the references, or give --accuracyAlgorithm and --accuracyThreshold."
        )
    return floor if math.isnan(own) else max(floor, _TIMES_THE_DEFAULT * own)
