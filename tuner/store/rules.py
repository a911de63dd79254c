"""What a stored file's results were measured under."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """The defaults are today's. `migrations` gives those of an older file, so that no other code knows of releases."""

    are_current: bool = True
    """Losses are judged, regions named and formats converted as they are today. If not, no result may be reused."""
    times_mix: bool = True
    """A time is that of the whole mix of shapes. If not, it is the first sample's."""
    sends_defaults: bool = False
    """The compiler was told every knob of a route, also where the user gave no expression."""
    credits_trimming: bool = True
    """The winner's changes are credited by taking them away. If not, their effects are fitted to all trials."""
