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
    reasons = []
    if speed:
        reasons.append(_beside_default(speed, versus, report, under_load))
    if versus:
        reasons.append(_beside_shipped(versus, report))
    return [reason for reason in reasons if reason]


def _beside_default(speed: Slowdown, versus: Slowdown | None, report: CheckResult, under_load: bool) -> Reason | None:
    standing = speed.standing(report.tolerance)
    if standing == "held":
        return None
    matches_shipped = versus is not None and versus.standing(report.tolerance) == "held"
    change = f"The speed-up was {report.recorded_speedup:.3f}× and is now {report.speedup:.3f}×"
    if standing == "unclear":
        if matches_shipped:
            return None
        return Reason("timing-unclear", f"{change}. {_doubt(speed, report)}")
    if matches_shipped:
        cause = "The default has caught up, or a change of runtime has slowed the shipped engine too"
        advice = f"but the route is as fast as the shipped engine. {cause}. Tune again"
        return Reason("default-caught-up", f"{change}, {advice}.")
    message = f"{change}: a fall beyond {_allowed(report)}."
    if versus is None:
        message += " If the default may have caught up, --against ENGINE can tell."
    if under_load:
        message += " The recorded figure is from a busy machine and may be inflated: record it on a quiet one."
    return Reason("speedup-fell", message)


def _beside_shipped(versus: Slowdown, report: CheckResult) -> Reason | None:
    standing = versus.standing(report.tolerance)
    if standing == "held":
        return None
    change = f"The route runs at {report.against_speedup:.3f}× the shipped engine's speed"
    if standing == "fell":
        return Reason("slower-than-shipped", f"{change}: a fall beyond {_allowed(report)}.")
    return Reason("timing-unclear", f"{change}. {_doubt(versus, report)}")


def allow_for_load(reasons: list[Reason], knob: str | None, busy_share: float | None) -> list[Reason]:
    """Load does not slow two engines alike where they differ in their threads, so a fall then proves nothing."""
    if knob is None or busy_share is None:
        return reasons
    message = (
        f"The route has lost speed, but other programs took {busy_share:.0%} of the CPU, which changes what "
        f"{knob} is worth. Check again on a quiet machine."
    )
    busy = Reason("machine-busy", message)
    allowed = []
    for reason in reasons:
        if reason.code not in _FALLS:
            allowed.append(reason)
        elif busy not in allowed:
            allowed.append(busy)
    return allowed


def _doubt(fall: Slowdown, report: CheckResult) -> str:
    least = max(0.0, _as_share(fall.size - 2 * fall.error))
    most = _as_share(fall.size + 2 * fall.error)
    return (
        f"Given how timings and builds vary, the fall may be anything from {least:.0%} to {most:.0%}, "
        f"against {_allowed(report)}."
    )


def _as_share(log_fall: float) -> float:
    return -math.expm1(min(-log_fall, 100))  # the cap keeps a wild error from overflowing


def _allowed(report: CheckResult) -> str:
    return f"the tolerance of {100 * report.tolerance:g}%"
