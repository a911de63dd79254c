"""Which of the scheduler's workers the sweep may use, and how long it waits when there are none."""

import asyncio
import time
from collections.abc import Callable
from operator import attrgetter

import dask
from dask.utils import parse_timedelta

from tuner.core.errors import TunerError
from tuner.core.plain import Plain, to_json
from tuner.core.progress import clock
from tuner.execution.cluster.member import Member

PATIENCE_SECONDS = 3600
GRACE_SECONDS = 5
"""For a worker that suits to join, where all that have come so far do not."""
_GATHERING_SECONDS = 30


def differences(found: Plain, expected: Plain) -> str:
    return "; ".join(
        f"its {name} is {found.get(name) or 'unset'}, and the sweep's is {value or 'unset'}"
        for name, value in expected.items()
        if found.get(name) != value
    )


class Roster:
    def __init__(self, note: Callable[[str], None], awaited: int) -> None:
        """`awaited` is how many workers are known to be on their way."""
        self._note, self._awaited = note, awaited
        self.members: dict[str, Member] = {}
        """By address, with those left out for as long as they stay connected."""
        self.admitted: dict[str, Member] = {}
        self.is_choosing = False
        """The next job decides what kind of worker the sweep is for."""
        self.changed, self.shrunk = asyncio.Event(), asyncio.Event()
        """Each is set once and then replaced."""
        self._left_out: dict[str, str] = {}
        self._has_lost_one = False
        self._first_admission: float | None = None
        self._last_in_use = time.monotonic()
        chosen = parse_timedelta(dask.config.get("distributed.scheduler.no-workers-timeout", None))
        self._patience = chosen or PATIENCE_SECONDS

    def usable(self) -> list[str]:
        if not (self.is_choosing and self.admitted):
            return list(self.admitted)
        is_gathering = len(self.admitted) + len(self._left_out) < max(len(self.members), self._awaited)
        if is_gathering and time.monotonic() - (self._first_admission or 0) < _GATHERING_SECONDS:
            return []
        kinds: dict[str, list[str]] = {}
        for member in sorted(self.admitted.values(), key=attrgetter("name")):
            kinds.setdefault(to_json(member.platform), []).append(member.address)
        return max(kinds.values(), key=len)

    def second_opinions(self, doubted: Member, function: str) -> list[str]:
        """Workers on other devices. Where such a job last worked on some of them, only those."""
        usable = (self.admitted[address] for address in self.usable())
        others = [other for other in usable if other is not doubted and not other.shares_device_with(doubted)]
        return [other.address for other in [other for other in others if function in other.working] or others]

    def admit(self, member: Member) -> None:
        if not member.gone.is_set():
            self.admitted[member.address] = member
            self._first_admission = self._first_admission or time.monotonic()
            self.wake()

    def place(self, member: Member, device: str) -> None:
        """Workers started without a GPU each all land on the first, which nothing else would show."""
        if member.device is None:
            member.device = device
            others = (other for other in self.members.values() if other is not member and not other.gone.is_set())
            if sharer := next((other for other in others if other.device == device), None):
                self._note(f"Worker {member.name} shares a device with worker {sharer.name}, so they take turns.")

    def leave_out(self, member: Member, reason: str) -> None:
        if not member.gone.is_set():
            self._left_out[member.address] = reason = reason.rstrip(".")
            self._note(f"Worker {member.name} is left out: {reason}.")
            self._drop(member)

    def lose(self, address: str, has_died: bool) -> None:
        self._left_out.pop(address, None)
        member = self.members.pop(address, None)
        if member and not member.gone.is_set():
            member.has_died, self._has_lost_one = has_died, True
            if member.has_station:
                self._note(f"Worker {member.name} has gone. Whatever it was running will run again.")
            self._drop(member)

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def check(self, has_work: bool) -> None:
        """Raises TunerError once work has waited too long for a worker."""
        now = time.monotonic()
        if self.admitted or not has_work or len(self._left_out) < len(self.members):
            self._last_in_use = now
        waited = now - self._last_in_use
        reason = next(reversed(self._left_out.values()), None)
        if self._awaited:
            is_hopeless = len(self._left_out) >= self._awaited
        else:
            is_hopeless = reason is not None and not self._has_lost_one and waited > GRACE_SECONDS
        if is_hopeless and has_work:
            raise TunerError(f"No worker can run this sweep: {reason}.\nMend that, then run it again with --continue.")
        if waited > self._patience:
            raise TunerError(f"No worker has been at hand for {clock(waited)}. Start one, then --continue.")
        if waited > 1 and not self._awaited and (reason is None or self._has_lost_one):
            self._note(f"No worker is at hand. Waiting up to {clock(self._patience)} for one to join.")

    def _drop(self, member: Member) -> None:
        member.gone.set()
        self.admitted.pop(member.address, None)
        self.shrunk.set()
        self.shrunk = asyncio.Event()
        self.wake()
