"""How many of an engine's answers are the reference's, whichever loss judged it. Loads no NumPy."""

import math

from tuner.data.accuracy.gate import make_gate
from tuner.data.accuracy.result import Answers, Checked
from tuner.data.accuracy.rules import is_ignored
from tuner.data.accuracy.table import LOSSES, MEAN, P95
from tuner.data.options import DataOptions

_MIN_P95_SAMPLES = 20
"""With fewer, the 95th percentile by nearest rank is the worst."""
_RULE_OF_THREE = 3
"""With no change among n answers, up to 3/n may change, at 95% confidence (Hanley and Lippman-Hand, 1983)."""


def agreement(checked: Checked, settings: DataOptions) -> dict[str, float]:
    """For each output that looks like logits, the share of its answers that equal the reference's."""
    return {name: 1 - each.changed / each.count for name, each in _logit_answers(checked, settings).items()}


def describe_agreement(checked: Checked, settings: DataOptions) -> str | None:
    """One line for the summary, over all the outputs that look like logits."""
    found = _logit_answers(checked, settings).values()
    if not found:
        return None
    count = sum(each.count for each in found)
    changed = sum(each.changed for each in found)
    line = f"{_percent(count - changed, count)} ({changed} of {count} answers changed)"
    labelled = sum(each.labelled for each in found)
    if labelled:
        right = sum(each.right for each in found)
        before = sum(each.right_in_reference for each in found)
        line += f"; accuracy {_percent(right, labelled)}, against the unchanged model's {_percent(before, labelled)}"
    return line


def rule_notes(checked: Checked, settings: DataOptions) -> list[str]:
    """Says where the samples are too few for the rule. `checked` is the winner's, or else any route's."""
    if settings.bounds_loss:  # too few would have been refused
        return []
    accuracy = checked.overall
    for each in make_gate(settings, None, reduced_precision=False).judged(accuracy):
        if each.is_guard or each.loss is None or each.epsilon == math.inf:
            continue
        if each.over == P95 and accuracy.samples < _MIN_P95_SAMPLES:
            return [
                f"--accuracyOver p95 is just the worst with fewer than {_MIN_P95_SAMPLES} samples, and there are "
                f"{accuracy.samples}. Give more with --loadInputs."
            ]
        is_rate = each.algorithm in LOSSES and LOSSES[each.algorithm].is_rate and each.over == MEAN
        if not is_rate or each.name not in accuracy.answers or each.epsilon == 0:
            continue
        answers = accuracy.answers[each.name]
        count = answers.labelled if each.algorithm == "drop" else answers.count
        needed = math.ceil(min(_RULE_OF_THREE / each.epsilon, 1e18) - 1e-9)
        if count < needed:
            return [
                f"The samples are too few to show {each.algorithm} ≤ {each.epsilon:g}: that takes {needed:,} "
                f"answers, and they hold {count:,}, so a route may pass by luck. Give more with --loadInputs."
            ]
    return []


def _logit_answers(checked: Checked, settings: DataOptions) -> dict[str, Answers]:
    if checked.overall.fault is not None:
        return {}
    found = {}
    for name, answers in checked.overall.answers.items():
        if name in checked.logits and answers.count and not is_ignored(settings, name):
            found[name] = answers
    return found


def _percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{part * 1000 // whole / 10:g}%"
