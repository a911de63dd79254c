"""The words for the facts that qualify a verdict."""

from tuner.measure.messages import was_killed
from tuner.store.remarks import (
    BlockStopped,
    BusyMachine,
    DefaultKilled,
    DisturbedDefault,
    FewerSamples,
    FewerShapes,
    NoisyTimings,
    OtherShapesNotTimed,
    OutOfTime,
    Remark,
    RouteNotCredited,
    SlowerAtShapes,
    SlowerWhenSustained,
    SurprisingSpeedup,
    WinnerStands,
)

_UNCONFIRMED_ROUTE = "The file is faster, but its route could not be confirmed by building it and the default again"
_NOT_CREDITED = {
    "luck": (
        "The gain belongs to this file alone: built again, its route was not reliably faster than the default built "
        "again. Ship the file."
    ),
    "build-failed": f"{_UNCONFIRMED_ROUTE}: one of those builds failed or missed ε.",
    "out-of-time": f"{_UNCONFIRMED_ROUTE}: --tuningTimeOut ran out; --continue goes on.",
}


def remark_text(remark: Remark) -> str:
    match remark:
        case OutOfTime():
            return "--tuningTimeOut ran out before the finalists had been timed afresh."
        case BlockStopped(error):
            fate = f"was {error}" if was_killed(error) else f"failed: {error}"
            return f"Timing the finalists afresh was cut short each time: a worker {fate}."
        case DefaultKilled(error):
            return f"Nothing is known of the default, whose worker was {error}, each time. Free some memory."
        case DisturbedDefault(route, default_ms, usual_ms):
            figures = f"{default_ms:.3g} ms, against {usual_ms:.3g} ms during the search"
            return f"{route} could not be confirmed: the default took {figures}."
        case SurprisingSpeedup(route, expected, speedup):
            return f"{route} could not be confirmed: the speed-up read {expected:.2f}× and then {speedup:.2f}×."
        case NoisyTimings(route, low, high, is_steady):
            cause = "too noisy" if is_steady else "at odds from block to block"
            return f"{route} could not be confirmed: the timings are {cause}, from {low:.2f}× to {high:.2f}×."
        case BusyMachine():
            return _busy_text(remark)
        case SlowerAtShapes(shapes, speedup):
            return f"The winner is slower than the default at {shapes}: {speedup:.2f}×."
        case SlowerWhenSustained(trial, sustained, paired):
            return f"Trial {trial} gives {sustained:.2f}× under sustained load, against {paired:.2f}× in short turns."
        case FewerShapes(timed, usual):
            return f"To fit --tuningTimeOut, {timed} shapes stood for the samples' traffic, in place of {usual}."
        case FewerSamples(recorded, checked):
            return (
                f"To fit --tuningTimeOut, the losses and any bound are from {recorded} of the {checked} samples. "
                "The winner was then seen to be within ε on all of them."
            )
        case OtherShapesNotTimed():
            return "--tuningTimeOut left no time to see whether the winner is slower than the default at some shape."
        case RouteNotCredited(cause):
            return f"{_NOT_CREDITED[cause]} No knob is credited, and a saved route is the default."
        case WinnerStands(is_open):
            text = "This winner was confirmed earlier. It stands, with those figures, as no better route is confirmed."
            if is_open:
                text += " --continue times the finalists again."
            return text


def _busy_text(remark: BusyMachine) -> str:
    risk = "the speed-up may be overstated"
    if remark.knob:
        risk = f"{remark.knob} may win only under load"
    text = f"Other programs took {remark.share:.0%} of the CPU, so {risk}."
    if remark.rules_out_pick:
        text += " If you deploy under such load, name that knob in --tuneBuildRoutes."
    return text
