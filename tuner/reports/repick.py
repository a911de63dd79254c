"""Judging a sweep's routes under another ε or algorithm, with no build."""

from dataclasses import replace

from tuner.core.errors import TunerError
from tuner.core.text import shell_command
from tuner.data.accuracy.gate import CUSTOM, check_settings
from tuner.store.history import History
from tuner.store.trtexec import one_algorithm_error
from tuner.sweep.existing_cache import resume_command


def pick_again(history: History, algorithm: str | None, epsilon: float | None, over: str | None = None) -> bool:
    """Whichever is None stays as the sweep was judged. Returns whether the rule has changed."""
    if algorithm is None and epsilon is None and over is None:
        return False
    settings, gate = history.settings, history.gate
    algorithm = algorithm or gate.algorithm
    epsilon = settings.accuracy_threshold if epsilon is None else epsilon
    _check_recorded(history, algorithm)
    new = replace(settings, accuracy_algorithm=None if algorithm == CUSTOM else algorithm, accuracy_threshold=epsilon)
    new = replace(new, accuracy_over=over or settings.accuracy_over)
    check_settings(replace(new, atol=None, rtol=None))  # those stay with the recorded l0 losses
    if (algorithm, epsilon, new.accuracy_over) == (gate.algorithm, settings.accuracy_threshold, settings.accuracy_over):
        return False
    history.adjust(new)
    history.check_recorded()
    return True


def has_losses(history: History) -> bool:
    return any(entry.trial.accuracy or entry.trial.accuracy_loss for entry in history.entries.values())


def confirm_command(history: History) -> str:
    """Its budget is the routes so far, so it builds only the engines that confirming needs."""
    settings = history.settings
    words = ["--accuracyAlgorithm", settings.accuracy_algorithm] if settings.accuracy_algorithm else []
    words += ["--accuracyOver", settings.accuracy_over] if settings.accuracy_over else []
    words += ["--accuracyThreshold", repr(settings.accuracy_threshold), "--maxTrials", str(len(history.entries))]
    return f"{resume_command(history.path, settings)} {shell_command(words)}"


def _check_recorded(history: History, algorithm: str) -> None:
    entries, judged_by = history.entries.values(), history.gate.algorithm
    if not has_losses(history) and not all(entry.failed for entry in entries):
        raise TunerError(
            f"{history.path} holds no losses, as accuracy was not checked. "
            "Leave out --accuracyThreshold and --accuracyAlgorithm."
        )
    if algorithm == judged_by:
        return
    if judged_by == CUSTOM:
        raise TunerError("This sweep is judged by its --accuracyFunction. Give --accuracyThreshold alone.")
    if any(entry.trial.imported and not entry.failed for entry in entries):
        raise one_algorithm_error(judged_by, algorithm)
