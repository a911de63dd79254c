"""What a GPU's driver reported while engines were timed: its clock, what throttled it, and who else used it."""

from dataclasses import dataclass

from tuner.backends.protocol import DeviceState


@dataclass(frozen=True)
class Conditions:
    """The range of some readings."""

    lowest_mhz: float
    highest_mhz: float
    throttled_by: tuple[str, ...] = ()
    other_processes: int = 0

    @classmethod
    def of(cls, state: DeviceState | None) -> "Conditions | None":
        if state is None:
            return None
        return cls(state.clock_mhz, state.clock_mhz, state.throttled_by, state.other_processes)

    def describe(self) -> str:
        lowest = f"{self.lowest_mhz:.0f}"
        highest = f"{self.highest_mhz:.0f}"
        text = f"{highest} MHz"
        if lowest != highest:
            text = f"{lowest} to {text}"
        if self.throttled_by:
            text += f", throttled by {' and '.join(self.throttled_by)}"
        return text


def widest(first: Conditions | None, second: Conditions | None) -> Conditions | None:
    if first is None or second is None:
        return first or second
    return Conditions(
        min(first.lowest_mhz, second.lowest_mhz),
        max(first.highest_mhz, second.highest_mhz),
        tuple(dict.fromkeys(first.throttled_by + second.throttled_by)),
        max(first.other_processes, second.other_processes),
    )
