"""Whether the accuracy rule measures what the user cares about. Works from a stored row, and loads no NumPy."""

import math

from tuner.data.accuracy.gate import MAX_GUARDED_LOSS, Gate, Judged, make_gate
from tuner.data.accuracy.result import Answers, Checked
from tuner.data.accuracy.rules import is_ignored
from tuner.data.accuracy.table import MEAN, P95, SLICE_LOSS
from tuner.data.names import brief_names
from tuner.data.options import DataOptions

_MIN_P95_SAMPLES = 20
_RULE_OF_THREE = 3


def agreement(checked: Checked, settings: DataOptions) -> dict[str, float]:
    """For each output that looks like logits, the share of its answers that equal the reference's."""
    return {name: 1 - each.changed / each.count for name, each in _logit_answers(checked, settings).items()}


def describe_agreement(checked: Checked, settings: DataOptions) -> str | None:
    """One line for the summary, over all the outputs that look like logits."""
    found = _logit_answers(checked, settings).values()
    if not found:
        return None
    count, changed = sum(each.count for each in found), sum(each.changed for each in found)
    line = f"{_percent(count - changed, count)} ({changed} of {count} answers changed)"
    if labelled := sum(each.labelled for each in found):
        right, before = sum(each.right for each in found), sum(each.right_in_reference for each in found)
        line += f"; accuracy {_percent(right, labelled)}, against the unchanged model's {_percent(before, labelled)}"
    return line


def rule_notes(checked: Checked, settings: DataOptions) -> list[str]:
    """Warnings about the rule in `settings`. `checked` is the winner's, or any route's where there is no winner."""
    if settings.accuracy_threshold is None and not settings.outputs:
        return []
    gate = make_gate(settings, None, reduced_precision=False)
    judged = [each for each in gate.judged(checked.overall) if each.loss is not None and each.epsilon < math.inf]
    if settings.accuracy_threshold is None:
        judged = [each for each in judged if each.algorithm != gate.algorithm]
    notes = (
        _offset(checked, judged),
        _too_few(checked, judged),
        _uneven(checked, judged),
        _loosely_held(gate, checked, judged),
    )
    return [note for note in notes if note]


def _logit_answers(checked: Checked, settings: DataOptions) -> dict[str, Answers]:
    answers = checked.overall.answers if checked.overall.fault is None else {}
    return {
        name: each
        for name, each in answers.items()
        if name in checked.logits and each.count and not is_ignored(settings, name)
    }


def _percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{part * 1000 // whole / 10:g}%"


def _offset(checked: Checked, judged: list[Judged]) -> str | None:
    blind = [each for each in judged if each.algorithm in ("cos", "relL2") and each.name in checked.offsets]
    if not (blind := [each for each in blind if not each.is_guard]):
        return None
    name, algorithm = blind[0].name, blind[0].algorithm
    note = f"{name!r} sits near {checked.offsets[name]:.3g}, and that offset swamps {algorithm}"
    answers = checked.overall.answers.get(name)
    if answers is None or not answers.count:
        return f"{note}, which hardly sees the differences between its values. Use --accuracyAlgorithm l2 or lInf."
    agrees = _percent(answers.count - answers.changed, answers.count)
    advice = "Use" if name in checked.logits else "Use --accuracyAlgorithm l2, or for logits"
    note += f", which cannot see answers change: top-1 agreement is {agrees}"
    return f"{note}. {advice} --accuracyAlgorithm top1 or kl."


def _too_few(checked: Checked, judged: list[Judged]) -> str | None:
    """With no change among n answers, up to 3/n may change, at 95% confidence (Hanley and Lippman-Hand, 1983)."""
    accuracy = checked.overall
    for each in judged:
        answers = accuracy.answers.get(each.name)
        if each.over == P95 and accuracy.samples < _MIN_P95_SAMPLES:
            return (
                f"--accuracyOver p95 is just the worst with fewer than {_MIN_P95_SAMPLES} samples, and there are "
                f"{accuracy.samples}. Give more with --loadInputs."
            )
        if answers and each.algorithm in ("top1", "drop") and each.over == MEAN and not each.is_guard:
            count = answers.labelled if each.algorithm == "drop" else answers.count
            if each.epsilon > 0 and count * each.epsilon < _RULE_OF_THREE - 1e-9:
                needed = math.ceil(min(_RULE_OF_THREE / each.epsilon, 1e18) - 1e-9)
                return (
                    f"The samples are too few to show {each.algorithm} ≤ {each.epsilon:g}: that takes {needed:,} "
                    f"answers, and they hold {count:,}, so a route may pass by luck. Give more with --loadInputs."
                )
    return None


def _uneven(checked: Checked, judged: list[Judged]) -> str | None:
    """A mean over samples counts a prefill of 60 rows as it does one decoded token."""
    for each in judged:
        answers = checked.overall.answers.get(each.name)
        passes = (each.algorithm, each.over) == ("top1", MEAN) and each.share <= 1 and not each.is_guard
        if passes and answers and answers.changed > each.epsilon * answers.count:
            return (
                f"top1 is {each.loss:.2g} as a mean over samples, but {answers.changed} of all {answers.count} answers "
                "changed, which is more than ε: the samples with many rows changed most. If every row is read, give "
                "--accuracyOver p95 or worst."
            )
    return None


def _loosely_held(gate: Gate, checked: Checked, judged: list[Judged]) -> str | None:
    """Nobody reads a cache but the model itself. Any other output that is merely guarded may matter to the user."""
    names = [each.name for each in judged if each.is_guard and each.algorithm != SLICE_LOSS]
    if not names:
        return None
    return (
        f"{gate.algorithm} does not apply to {brief_names(names, checked.overall.losses)}, where only a loss above "
        f"{MAX_GUARDED_LOSS:g} fails. To hold it closer, give it a rule under `outputs` in --config."
    )
