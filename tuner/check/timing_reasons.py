"""What the two comparisons of speed, with the default and with the shipped engine, mean together."""

import math

from tuner.check.findings import CheckResult, Reason
from tuner.check.slowdown import Slowdown

_FALLS = ("speedup-fell", "slower-than-shipped", "default-caught-up")


def timing_reasons(
    speed: Slowdown | None, versus: Slowdown | None, report: CheckResult, under_load: bool
) -> list[Reason]:
    """`speed` is the fall of the speed-up, and `versus` that of the route's speed from the shipped engine's.

    `under_load` is how the recorded speed-up was timed.
    """
    tolerance = report.tolerance
    own, shipped = (fall.standing(tolerance) if fall else None for fall in (speed, versus))
    allowed = f"the tolerance of {100 * tolerance:g}%"
    reasons = []
    if speed and own != "held":
        change = f"The speed-up was {report.recorded_speedup:.3f}× and is now {report.speedup:.3f}×"
        if own == "fell" and shipped == "held":
            cause = "The default has caught up, or a change of runtime has slowed the shipped engine too"
            advice = f"but the route is as fast as the shipped engine. {cause}. Tune again"
            reasons.append(Reason("default-caught-up", f"{change}, {advice}."))
        elif own == "fell":
            hint = "" if versus else " If the default may have caught up, --against ENGINE can tell."
            if under_load:
                hint += " The recorded figure is from a busy machine and may be inflated: record it on a quiet one."
            reasons.append(Reason("speedup-fell", f"{change}: a fall beyond {allowed}.{hint}"))
        elif shipped != "held":
            reasons.append(Reason("timing-unclear", f"{change}. {_doubt(speed, allowed)}"))
    if versus and shipped != "held":
        change = f"The route runs at {report.against_speedup:.3f}× the shipped engine's speed"
        if shipped == "fell":
            reasons.append(Reason("slower-than-shipped", f"{change}: a fall beyond {allowed}."))
        else:
            reasons.append(Reason("timing-unclear", f"{change}. {_doubt(versus, allowed)}"))
    return reasons


def allow_for_load(reasons: list[Reason], knob: str | None, busy_share: float | None) -> list[Reason]:
    """Load does not slow two engines alike where they differ in their threads, so a fall then proves nothing."""
    if knob is None or busy_share is None:
        return reasons
    message = (
        f"The route has lost speed, but other programs took {busy_share:.0%} of the CPU, which changes what "
        f"{knob} is worth. Check again on a quiet machine."
    )
    busy = Reason("machine-busy", message)
    return list(dict.fromkeys(busy if reason.code in _FALLS else reason for reason in reasons))


def _doubt(fall: Slowdown, allowed: str) -> str:
    least, most = (-math.expm1(min(-fall.size - side * 2 * fall.error, 100)) for side in (-1, 1))
    return (
        f"Given how timings and builds vary, the fall may be anything from {max(least, 0):.0%} to {most:.0%}, "
        f"against {allowed}."
    )
