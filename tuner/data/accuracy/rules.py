"""Which accuracy settings apply to which output, and which combinations make no sense."""

import math
from collections.abc import Sequence

from tuner.core.errors import TunerError
from tuner.core.shapes import unknown_name
from tuner.data.accuracy.table import LOSSES, default_limits
from tuner.data.names import best_match, matches
from tuner.data.options import DataOptions, OutputRule

TRTEXEC_ALGORITHM = "l0"
_EVEN_CHANCE = 0.5


def ignored_outputs(settings: DataOptions) -> tuple[str, ...]:
    """Names or patterns."""
    return tuple(rule.name for rule in settings.outputs if rule.ignore)


def own_rules(settings: DataOptions) -> list[OutputRule]:
    """The rules that give an output an algorithm or an ε of its own."""
    return [rule for rule in settings.outputs if _has_limit(rule) and not rule.ignore]


def _has_limit(rule: OutputRule) -> bool:
    return rule.algorithm is not None or rule.threshold is not None


def rule_for(settings: DataOptions, output: str) -> OutputRule | None:
    rules = {rule.name: rule for rule in settings.outputs if rule.ignore or _has_limit(rule)}
    name = best_match(rules, output)
    if name is None:
        return None
    return rules[name]


def is_ignored(settings: DataOptions, output: str) -> bool:
    rule = rule_for(settings, output)
    return rule is not None and rule.ignore


def general_algorithm(settings: DataOptions) -> str:
    """With labels, what counts is not whether an answer changed but whether it is still right."""
    if settings.load_labels and settings.accuracy_algorithm in (None, "top1"):
        return "drop"
    return settings.accuracy_algorithm or TRTEXEC_ALGORITHM


def algorithm_of(rule: OutputRule, settings: DataOptions) -> str:
    return rule.algorithm or general_algorithm(settings)


def is_compared_directly(settings: DataOptions, output: str) -> bool:
    """Whether the output must match its reference element by element."""
    rule = rule_for(settings, output)
    if rule is None:
        return settings.accuracy_function is None
    return not rule.ignore


def check_output_names(settings: DataOptions, names: Sequence[str]) -> None:
    for rule in settings.outputs:
        if not any(matches(rule.name, name) for name in names):
            raise unknown_name("The `outputs` setting", rule.name, "output", names)
    if settings.accuracy_function is None and all(is_ignored(settings, name) for name in names):
        raise TunerError("Every output is ignored, so nothing would be checked. Keep one, or add --accuracyFunction.")


def check_settings(settings: DataOptions) -> None:
    """Refuse accuracy settings that contradict each other, or that would hold a route to nothing."""
    _check_general_rule(settings)
    _check_confidence(settings)
    for rule in settings.outputs:
        _check_output_rule(rule, settings)
    algorithms = set()
    if settings.accuracy_threshold is not None and not settings.accuracy_function:
        algorithms.add(general_algorithm(settings))
        _check_epsilon("--accuracyThreshold", general_algorithm(settings), settings.accuracy_threshold)
    for rule in own_rules(settings):
        algorithm = algorithm_of(rule, settings)
        algorithms.add(algorithm)
        epsilon = settings.accuracy_threshold if rule.threshold is None else rule.threshold
        if epsilon is not None:
            _check_epsilon(f"The accuracyThreshold of {rule.name!r}", algorithm, epsilon)
    if "drop" in algorithms and not settings.load_labels:
        raise TunerError("The drop in accuracy needs labels. Give --loadLabels, or use --accuracyAlgorithm=top1.")
    has_tolerance = settings.atol is not None or settings.rtol is not None
    if has_tolerance and "l0" not in algorithms:
        raise TunerError(
            "--atol and --rtol apply only to l0. Drop them, or give --accuracyAlgorithm=l0 and --accuracyThreshold."
        )


def _check_general_rule(settings: DataOptions) -> None:
    if settings.accuracy_algorithm and settings.accuracy_function:
        raise TunerError("--accuracyFunction replaces --accuracyAlgorithm. Give only one of them.")
    if settings.load_labels and settings.accuracy_function:
        raise TunerError("--accuracyFunction is not given the labels. Drop it or --loadLabels.")
    loss_flags = {
        "--accuracyFunction": settings.accuracy_function,
        "--accuracyAlgorithm": settings.accuracy_algorithm,
        "--loadLabels": settings.load_labels,
    }
    if settings.accuracy_threshold is None:
        if settings.tune_precision and default_limits(settings.accuracy_algorithm or ""):
            del loss_flags["--accuracyAlgorithm"]
        for flag, value in (loss_flags | {"--accuracyOver": settings.accuracy_over}).items():
            if value:
                raise TunerError(f"{flag} needs an ε. Add --accuracyThreshold, the largest loss that you accept.")
    elif settings.tune_precision and not any(loss_flags.values()):
        raise TunerError(
            "With --tunePrecision, an ε needs the loss that it limits. Add --accuracyAlgorithm, or leave out "
            "--accuracyThreshold, and each output gets a loss and an ε that suit it."
        )


def _check_confidence(settings: DataOptions) -> None:
    confidence = settings.accuracy_confidence
    if 0 < confidence <= _EVEN_CHANCE:
        raise TunerError(
            f"--accuracyConfidence {confidence:g} is no better than a guess. Give one such as 0.95, or 0 to judge the "
            "samples alone."
        )
    if settings.held_out_samples is not None and not confidence:
        raise TunerError("--heldOutSamples is for a bound, and --accuracyConfidence 0 asks for none. Drop one of them.")


def _check_output_rule(rule: OutputRule, settings: DataOptions) -> None:
    if rule.ignore and _has_limit(rule):
        raise TunerError(f"The output {rule.name!r} is both ignored and given a rule. Keep one of the two.")
    can_inherit_epsilon = settings.accuracy_threshold is not None and not settings.accuracy_function
    if rule.algorithm and rule.threshold is None and not can_inherit_epsilon:
        raise TunerError(f"The output {rule.name!r} has an accuracyAlgorithm but no ε. Add its accuracyThreshold.")


def _check_epsilon(setting: str, algorithm: str, epsilon: float) -> None:
    if epsilon <= LOSSES[algorithm].loosest or epsilon == math.inf:
        return
    raise TunerError(
        f"{setting} is {epsilon:g}, and even unrelated outputs could pass {algorithm} ≤ {epsilon:g}. "
        f"ε is the largest loss that you accept. {_what_was_meant(epsilon)}, or inf for no limit."
    )


def _what_was_meant(epsilon: float) -> str:
    """The usual slips are a similarity for a distance, and a percentage for a share."""
    if epsilon < 1:
        return f"For a similarity or an agreement of {epsilon:g}, give {1 - epsilon:.6g}"
    if epsilon < 50:
        return f"For {epsilon:g}%, give {epsilon / 100:.6g}"
    if epsilon <= 100:
        return f"For an agreement of {epsilon:g}%, give {1 - epsilon / 100:.6g}"
    return "Give a small one, such as 0.01"


def refuse_generated(settings: DataOptions) -> None:
    """For a search of precisions on a model that takes inputs."""
    if settings.accuracy_confidence and not (settings.load_inputs or settings.recording):
        raise TunerError(
            "A search of precisions needs real samples: calibrated and judged on generated ones, an engine may be far "
            "off on every real input. Give 8 or more with --loadInputs, or "
            "--accuracyConfidence 0 to judge routes on generated ones alone."
        )
