"""Small knob lists, and a loop that drives a search."""

from routes import Knobs, parse
from routes.knobs import Knob

KNOBS = Knobs(
    [
        Knob("-conv_lowering", ("on", "off"), "on"),
        Knob("-kgen:tiling", ("0", "1", "2"), "2"),
        Knob("-kgen:topk_algo", (), "0", open_ended=True),
        Knob("-copy_ppg", ("on", "off"), "on"),
        Knob("-copy_ppg_fwd", ("on", "off"), "off"),
        Knob("-formats:DS", ("on", "off"), "on", "Some help."),
        Knob("-peep:max", ("1", "2"), "0", open_ended=True),
    ],
    "2.21",
)


def switches(count):
    """A space of `count` knobs, -k0 onwards, all off by default."""
    return parse("-.*=*", Knobs(Knob(f"-k{index}", ("off", "on"), "off") for index in range(count)))


def switched(route):
    return {int(name[2:]) for name in route.changes}


def sweep(search, measure, **extras):
    """Run to the end. `measure` gives a time, or a time and a loss. Returns (route, time, loss) in order."""
    results = []
    while (route := search.ask()) is not None:
        outcome = measure(route)
        results.append((route, *(outcome if isinstance(outcome, tuple) else (outcome, 0.0))))
        search.tell(*results[-1], **extras)
    return results


def winner(results):
    return min((result for result in results if result[1] and result[2] <= 1), key=lambda result: result[1])[0]
