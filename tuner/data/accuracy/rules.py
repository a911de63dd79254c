"""Which accuracy settings apply to which output, and which combinations make no sense."""

from collections.abc import Sequence

from tuner.core.errors import TunerError
from tuner.core.shapes import unknown_name
from tuner.data.names import best_match, matches
from tuner.data.options import DataOptions, OutputRule

TRTEXEC_ALGORITHM = "l0"


def ignored_outputs(settings: DataOptions) -> tuple[str, ...]:
    """Names or patterns."""
    return tuple(rule.name for rule in settings.outputs if rule.ignore)


def own_rules(settings: DataOptions) -> list[OutputRule]:
    """The rules that give an output an algorithm or an ε of its own."""
    return [rule for rule in settings.outputs if not rule.ignore and (rule.algorithm or rule.threshold is not None)]


def rule_for(settings: DataOptions, output: str) -> OutputRule | None:
    rules = {rule.name: rule for rule in settings.outputs if rule != OutputRule(rule.name)}
    name = best_match(rules, output)
    return None if name is None else rules[name]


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
    return settings.accuracy_function is None if rule is None else not rule.ignore


def check_output_names(settings: DataOptions, names: Sequence[str]) -> None:
    for rule in settings.outputs:
        if not any(matches(rule.name, name) for name in names):
            raise unknown_name("The `outputs` setting", rule.name, "output", names)
    if settings.accuracy_function is None and all(is_ignored(settings, name) for name in names):
        raise TunerError("Every output is ignored, so nothing would be checked. Keep one, or add --accuracyFunction.")


def check_settings(settings: DataOptions) -> None:
    has_epsilon = settings.accuracy_threshold is not None
    algorithm, function = settings.accuracy_algorithm, settings.accuracy_function
    if algorithm and function:
        raise TunerError("--accuracyFunction replaces --accuracyAlgorithm. Give only one of them.")
    if settings.load_labels and function:
        raise TunerError("--accuracyFunction is not given the labels. Drop it or --loadLabels.")
    given = {"--accuracyFunction": function, "--accuracyAlgorithm": algorithm}
    given |= {"--loadLabels": "drop" if settings.load_labels else None, "--accuracyOver": settings.accuracy_over}
    if not has_epsilon and (flag := next((flag for flag, value in given.items() if value), None)):
        raise TunerError(f"{flag} needs an ε. Add --accuracyThreshold, the largest loss that you accept.")
    if settings.tune_precision and not (algorithm or function or settings.load_labels):
        raise TunerError(
            "--tunePrecision trades accuracy for speed, so it needs both an algorithm and an ε, "
            "as in --accuracyAlgorithm=top1 --accuracyThreshold=0.02 for a classifier or a decoder, "
            "or --accuracyAlgorithm=cos --accuracyThreshold=1e-3 for embeddings."
        )
    for rule in settings.outputs:
        if rule.ignore and (rule.algorithm or rule.threshold is not None):
            raise TunerError(f"The output {rule.name!r} is both ignored and given a rule. Keep one of the two.")
        if rule.algorithm and rule.threshold is None and (function or not has_epsilon):
            raise TunerError(f"The output {rule.name!r} has an accuracyAlgorithm but no ε. Add its accuracyThreshold.")
    in_use = {algorithm_of(rule, settings) for rule in own_rules(settings)}
    if has_epsilon and not function:
        in_use.add(general_algorithm(settings))
    if "drop" in in_use and not settings.load_labels:
        raise TunerError("The drop in accuracy needs labels. Give --loadLabels, or use --accuracyAlgorithm=top1.")
    if (settings.atol is not None or settings.rtol is not None) and "l0" not in in_use:
        raise TunerError(
            "--atol and --rtol apply only to l0. Drop them, or give --accuracyAlgorithm=l0 and --accuracyThreshold."
        )
