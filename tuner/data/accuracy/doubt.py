"""What a sample's errors would cost in kl if the model were in doubt, and whether it is.

An answer that the model is sure of hardly diverges, however wrong its scores. So a confident classifier's mean kl comes
from a few doubtful inputs, which a small set may lack. The errors of the scores show on every sample.
"""

import math

import numpy as np

from tuner.data.accuracy.leads import Lead
from tuner.data.accuracy.sample_losses import Doubt
from tuner.data.accuracy.task_losses import Pair, log_probabilities
from tuner.data.elements import Array

_SURE = 0.9
"""A probability. Above it, an error costs about a third of what it does in a tie, or less."""
_RIVALS = 8
"""Even a doubtful model shares most of its probability among a few classes."""
_LEAST_LOGIT = -80.0
"""Below the best. Classes that score less are suppressed, with a number that differs between formats."""
_LEAST_PROBABILITY, _LARGEST_SIGMOID = 1e-6, 0.99
"""Beyond these, half precision rounds a probability too coarsely to show the error of its logit."""
_MOST_SCORES = 1 << 18
"""Of one sample. Rows are skipped beyond that, so that this takes less time than kl itself."""
_MOST_LEADS = 32
"""Of one sample, as in a bound no sample counts for more answers."""


def doubt_of(pair: Pair) -> Doubt:
    actual, reference = pair.rows(-math.inf)
    if not reference.size:
        return Doubt(0.0, is_doubtful=False)
    step = math.ceil(reference.size / _MOST_SCORES)
    actual, reference = actual[::step], reference[::step]
    with np.errstate(all="ignore"):
        if pair.form == "sigmoids":
            return _of_labels(actual.astype(np.float64), reference.astype(np.float64))
        rivals = np.argpartition(reference, -min(_RIVALS, reference.shape[1]))[:, -_RIVALS:]
        ours = log_probabilities(np.take_along_axis(actual, rivals, -1), pair.form)
        theirs = log_probabilities(np.take_along_axis(reference, rivals, -1), pair.form)
    least = math.log(_LEAST_PROBABILITY) if pair.form == "probabilities" else _LEAST_LOGIT
    errors = np.ma.masked_array(ours - theirs, np.minimum(ours, theirs) < least)
    variances = np.ma.filled(errors.var(-1), 0.0)
    is_doubtful = bool((theirs.max(-1) < math.log(_SURE)).any())
    return Doubt(float(variances.mean()) / 2, is_doubtful, _leads(ours, theirs, least))


def _leads(ours: Array, theirs: Array, least: float) -> tuple[Lead, ...]:
    """Both hold log probabilities."""
    if theirs.shape[1] < 2:
        return ()
    step = math.ceil(len(theirs) / _MOST_LEADS)
    ours, theirs = ours[::step], theirs[::step]
    best_last = np.argsort(theirs)
    ours, theirs = np.take_along_axis(ours, best_last, -1), np.take_along_axis(theirs, best_last, -1)
    leads = theirs[:, -1:] - theirs[:, :-1]
    errors = np.abs(ours[:, -1:] - ours[:, :-1] - leads).clip(max=-_LEAST_LOGIT)
    # Every rival shows how large the errors are, unless it is suppressed.
    shifts = np.ma.masked_array(errors, theirs[:, :-1] <= least).mean(-1).filled(0.0)
    sizes = leads[:, -1]
    return tuple(map(Lead, sizes.tolist(), shifts.tolist()))


def _of_labels(actual: Array, reference: Array) -> Doubt:
    """Each label is a choice between two classes, and the worst of a row counts, as it does in kl."""
    is_shown = (np.minimum(actual, reference) > _LEAST_PROBABILITY) & (np.maximum(actual, reference) < _LARGEST_SIGMOID)
    errors = np.where(is_shown, np.log(actual / (1 - actual)) - np.log(reference / (1 - reference)), 0.0)
    is_doubtful = (reference > 1 - _SURE) & (reference < _SURE)
    return Doubt(float((errors**2).max(-1).mean()) / 8, bool(is_doubtful.any()))
