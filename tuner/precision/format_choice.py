"""The formats of one run: those that its back end and device run, as far as its flags ask for them."""

from tuner.backends.precision import DeviceLimits, PrecisionTraits
from tuner.core.errors import TunerError
from tuner.precision.formats import FLAGS, FORMATS, Formats, supported_formats
from tuner.precision.request import PrecisionRequest


def choose_formats(traits: PrecisionTraits, request: PrecisionRequest) -> tuple[Formats, list[str]]:
    """With notes for the user. Raises TunerError where the request needs a format that cannot be had."""
    supported = supported_formats(traits)
    named = [name for name in FORMATS if request.names_format(name)]
    if not (request.takes_any_format or named):
        # Asking for the limits may start the device, which such a run has no need of.
        return supported, []
    limits = traits.device()
    missing = _missing_formats(supported, limits)
    usable = [name for name in supported if name not in missing]
    for name in named:
        if name in missing and request.demands_format(name):
            raise TunerError(f"The route asks for {name}, but {missing[name]}. Choose from {', '.join(usable)}.")
    notes = list(limits.notes)
    flags = request.format_flags
    if flags and "--best" not in flags:
        notes += _idle_flags(flags, missing, usable)
        asked = set(named)
        for flag in flags:
            asked.update(FLAGS[flag])
        usable = [name for name in usable if name in asked]
    return {name: supported[name] for name in usable}, notes


def _missing_formats(supported: Formats, limits: DeviceLimits) -> dict[str, str]:
    """Why, for each format that cannot be had."""
    missing = {}
    for name in FORMATS:
        if name not in supported:
            missing[name] = "this back end does not run it"
            continue
        for rewrite in supported[name]:
            if rewrite.element.name in limits.lacks:
                missing.setdefault(name, limits.lacks[rewrite.element.name])
    return missing


def _idle_flags(flags: tuple[str, ...], missing: dict[str, str], usable: list[str]) -> list[str]:
    """A note on each flag that has no effect. Raises TunerError where none has any."""
    notes = []
    for flag in flags:
        name = FLAGS[flag][0]
        if name in missing:
            notes.append(f"{flag} asks for {name}, but {missing[name]}.")
    if len(notes) == len(flags):
        raise TunerError(f"{notes[0]} Give --tunePrecision to search {', '.join(usable)}.")
    return notes
