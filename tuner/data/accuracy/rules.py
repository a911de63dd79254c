"""Which accuracy settings apply to which output, and which combinations make no sense."""

from collections.abc import Sequence

from tuner.core.errors import TunerError
from tuner.core.shapes import unknown_name
from tuner.data.options import DataOptions, OutputRule

TRTEXEC_ALGORITHM = "l0"


def ignored_outputs(settings: DataOptions) -> tuple[str, ...]:
    return tuple(rule.name for rule in settings.outputs if rule.ignore)


def own_rules(settings: DataOptions) -> list[OutputRule]:
    """The rules that give an output an algorithm or an ε of its own."""
    return [rule for rule in settings.outputs if not rule.ignore and (rule.algorithm or rule.threshold is not None)]


def algorithm_of(rule: OutputRule, settings: DataOptions) -> str:
    return rule.algorithm or settings.accuracy_algorithm or TRTEXEC_ALGORITHM


def is_compared_directly(settings: DataOptions, output: str) -> bool:
    """Whether the output must match its reference element by element."""
    if output in ignored_outputs(settings):
        return False
    return settings.accuracy_function is None or any(rule.name == output for rule in own_rules(settings))


def check_output_names(settings: DataOptions, names: Sequence[str]) -> None:
    for rule in settings.outputs:
        if rule.name not in names:
            raise unknown_name("The `outputs` setting", rule.name, "output", names)
    if settings.accuracy_function is None and set(names) <= set(ignored_outputs(settings)):
        raise TunerError("Every output is ignored, so nothing would be checked. Keep one, or add --accuracyFunction.")


def check_settings(settings: DataOptions) -> None:
    has_epsilon = settings.accuracy_threshold is not None
    algorithm, function = settings.accuracy_algorithm, settings.accuracy_function
    if algorithm and function:
        raise TunerError("--accuracyFunction replaces --accuracyAlgorithm. Give only one of them.")
    if (algorithm or function) and not has_epsilon:
        flag = "--accuracyFunction" if function else "--accuracyAlgorithm"
        raise TunerError(f"{flag} needs an ε. Add --accuracyThreshold, the largest loss that you accept.")
    if settings.tune_precision and not (algorithm or function):
        raise TunerError(
            "--tunePrecision trades accuracy for speed, so it needs both an algorithm and an ε, "
            "as in --accuracyAlgorithm=cos --accuracyThreshold=1e-3."
        )
    for rule in settings.outputs:
        if rule.ignore and (rule.algorithm or rule.threshold is not None):
            raise TunerError(f"The output {rule.name!r} is both ignored and given a rule. Keep one of the two.")
        if rule.algorithm and rule.threshold is None and (function or not has_epsilon):
            raise TunerError(f"The output {rule.name!r} has an accuracyAlgorithm but no ε. Add its accuracyThreshold.")
    in_use = {algorithm_of(rule, settings) for rule in own_rules(settings)}
    if has_epsilon and not function:
        in_use.add(algorithm or TRTEXEC_ALGORITHM)
    if (settings.atol is not None or settings.rtol is not None) and "l0" not in in_use:
        raise TunerError(
            "--atol and --rtol apply only to l0. Drop them, or give --accuracyAlgorithm=l0 and --accuracyThreshold."
        )
