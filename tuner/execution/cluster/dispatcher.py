"""Jobs as Dask tasks. Dask picks the worker; this sends it the files, and tries again where it is lost."""

import asyncio
import contextlib
import itertools
import json
import secrets
from collections.abc import AsyncIterator, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.plain import Plain, from_plain, to_json
from tuner.execution.cluster import station
from tuner.execution.cluster.connection import Connection, one_line
from tuner.execution.cluster.member import Member, WorkerGone, unless
from tuner.execution.cluster.messages import (
    Assignment,
    Claim,
    Report,
    WorkerFault,
    has_failed,
    name_of,
    reason_of,
    tuner_version,
)
from tuner.execution.cluster.roster import Roster, differences
from tuner.execution.protocol import FilesLost, Job, Outcome

MAX_WORKERS_KILLED = 3
MAX_FALSE_FAILURES = 2
_LISTING_SECONDS = 0.5
_PROBE_SECONDS = 600


class _DiedRunningIt(WorkerGone):
    """The job had begun, so it may be the cause."""


class Dispatcher:
    """Lives in one event loop."""

    def __init__(self, connection: Connection, roster: Roster, gpu: int | None) -> None:
        self._connection, self._client, self._roster, self._gpu = connection, connection.client, roster, gpu
        self._sweep, self._version = f"tuner-{secrets.token_hex(6)}", tuner_version()
        self._numbers = itertools.count()
        self._claims: dict[str, asyncio.Future[Claim]] = {}
        self._holders: dict[str, Member] = {}
        self._probe: Job | None = None
        self._expected: Plain = {}
        self._examining: set[Member] = set()
        self._line = asyncio.Lock()
        self._with_dask = 0
        self._chores = asyncio.TaskGroup()
        self._client.subscribe_topic(self._sweep, self._on_claim)
        self._client.subscribe_topic("all", self._on_news)

    async def watch(self) -> None:
        """Follow the scheduler's workers until cancelled. Raises TunerError where no job can run any more."""
        try:
            async with self._chores:
                while not self._connection.is_broken:
                    self._reconcile(await self._connection.workers())
                    self._roster.check(has_work=self._line.locked())
                    await asyncio.sleep(_LISTING_SECONDS if self._roster.admitted else _LISTING_SECONDS / 5)
                raise self._connection.lost()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def require(self, probe: Job, expected: Plain) -> None:
        self._probe, self._expected = replace(probe, time_limit=probe.time_limit or _PROBE_SECONDS), expected
        self._roster.is_choosing = not expected
        self._roster.admitted.clear()
        for member in self._roster.members.values():
            self._start_examining(member)

    async def run(self, job: Job) -> Outcome:
        """A failure is believed only of a worker whose last such job worked, or once another device agrees.

        A GPU with room to run an engine but not to build one fails at once, and so would be handed nearly every route.
        """
        outcome = await self._run(job)
        member = self._holders.get(outcome.place)
        if member is None:
            return outcome
        was_working = job.function in member.working
        member.record(job, outcome)
        if was_working or not has_failed(outcome):
            return outcome
        second = await self._run(job, apart_from=member)
        if other := self._holders.get(second.place):
            other.record(job, second)
        if has_failed(second):
            await self.discard(second)
            return outcome
        await self.discard(outcome)
        member.false_failures += 1
        if member.false_failures >= MAX_FALSE_FAILURES:
            self._leave_out(member, f"jobs that work elsewhere keep failing on it: {reason_of(outcome)}")
        return second

    async def fetch(self, outcome: Outcome, folder: Path) -> None:
        member = self._holders[outcome.place]
        try:
            await member.receive(outcome.place, outcome.files, folder)
        except WorkerGone:
            raise FilesLost from None
        except (WorkerFault, ValueError) as fault:
            self._leave_out(member, str(fault))
            raise FilesLost from None

    async def discard(self, outcome: Outcome) -> None:
        if member := self._holders.pop(outcome.place, None):
            with contextlib.suppress(WorkerGone, WorkerFault):
                await member.call("discard", outcome.place)

    async def close(self) -> None:
        # Or the scheduler would log its failure to tell this client that it has left.
        for topic in (self._sweep, "all"):
            self._client.unsubscribe_topic(topic)
        await asyncio.gather(*(member.close() for member in self._roster.members.values() if member.has_station))

    async def _run(self, job: Job, apart_from: Member | None = None) -> Outcome:
        killed = 0
        while killed < MAX_WORKERS_KILLED:
            try:
                async with self._turn() as addresses:
                    if apart_from and not (addresses := self._roster.second_opinions(apart_from, job.function)):
                        return Outcome("refused", error="There is no other device to try it on.")
                    return await self._attempt(job, addresses)
            except WorkerGone as gone:
                killed += isinstance(gone, _DiedRunningIt)
        return Outcome("crashed", error=f"was given up after {killed} workers died while running it")

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[list[str]]:
        """Dask never has more tasks than there are workers, so none queues behind a long build while a device idles."""
        async with self._line:
            while self._with_dask >= len(addresses := self._roster.usable()):
                await self._roster.changed.wait()
            self._with_dask += 1
        try:
            yield addresses
        finally:
            self._with_dask -= 1
            self._roster.wake()

    async def _attempt(self, job: Job, addresses: list[str]) -> Outcome:
        """Raises WorkerGone. Dask would run a lost task again by itself, but that one is never told to begin."""
        key = f"{self._sweep}-{next(self._numbers)}"
        claimed = self._claims[key] = asyncio.get_running_loop().create_future()
        task = self._client.submit(
            station.perform, self._sweep, to_json(Assignment.of(job)), key=key, workers=addresses, retries=0
        )
        reported = asyncio.ensure_future(self._report(task))
        try:
            either: list[asyncio.Future[Any]] = [claimed, reported]
            await unless(self._roster.shrunk, asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))
            if claimed.done():
                address = claimed.result().worker
            elif not (address := reported.result().worker):
                raise await self._unplaced(reported.result().fault)
            member = self._roster.members.get(address)
            if member is None:
                raise WorkerGone
            outcome = await self._see_through(member, job, claimed.result() if claimed.done() else None, reported)
            self._holders[outcome.place] = member
            return outcome
        finally:
            del self._claims[key]
            reported.cancel()
            task.release()

    async def _see_through(
        self, member: Member, job: Job, claim: Claim | None, reported: "asyncio.Future[Report]"
    ) -> Outcome:
        has_begun = False
        try:
            if claim:
                self._roster.place(member, claim.device)
                sets = {name_of(files): files for files in job.inputs.values()}
                for name in claim.missing:
                    await member.send(sets[name])
                has_begun = True
                await member.call("begin", claim.key)
            report = await unless(member.gone, reported)
            if report.outcome:
                return report.outcome
            if report.fault and report.worker == member.address:
                raise WorkerFault(report.fault)
            await member.fail(f"Dask dropped its task{f' ({report.fault})' if report.fault else ''}")
        except WorkerFault as fault:
            self._leave_out(member, str(fault))
            raise WorkerGone from None
        except WorkerGone:
            raise (_DiedRunningIt if has_begun and member.has_died else WorkerGone) from None

    @staticmethod
    async def _report(task: Any) -> Report:
        try:
            return from_plain(json.loads(await task), Report)
        except Exception as error:
            return Report("", fault=one_line(error.__cause__ or error))

    async def _unplaced(self, reason: str | None) -> Exception:
        """What it means that Dask failed a task which no station had claimed."""
        await unless(self._roster.shrunk, asyncio.sleep(_LISTING_SECONDS))
        if self._connection.is_broken:
            return self._connection.lost()
        return TunerError(f"Dask cannot run the sweep's tasks: {reason}\nInstall the same tuner on the scheduler too.")

    def _on_claim(self, event: tuple[float, str]) -> None:
        claim = from_plain(json.loads(event[1]), Claim)
        if (claimed := self._claims.get(claim.key)) and not claimed.done():
            claimed.set_result(claim)

    def _on_news(self, event: tuple[float, Any]) -> None:
        news = event[1]
        if isinstance(news, dict) and news.get("action") == "remove-worker":
            self._roster.lose(news["worker"], has_died=not news.get("expected"))

    def _reconcile(self, addresses: list[str]) -> None:
        members = self._roster.members
        for address in members.keys() - set(addresses):
            self._roster.lose(address, has_died=True)
        for address in set(addresses) - members.keys():
            members[address] = Member(self._client, self._sweep, address)
            self._start_examining(members[address])
        self._roster.wake()

    def _start_examining(self, member: Member) -> None:
        if member not in self._examining and not member.gone.is_set():
            self._examining.add(member)
            self._do(self._examine(member))

    async def _examine(self, member: Member) -> None:
        try:
            if not member.has_station:
                await member.open(self._version, self._gpu)
            while (probe := self._probe) and member.probed != probe.request and not member.gone.is_set():
                with contextlib.suppress(WorkerGone):  # it may be another worker that has gone
                    outcome = await self._attempt(probe, [member.address])
                    await self.discard(outcome)
                    if has_failed(outcome):
                        raise WorkerFault(reason_of(outcome))
                    member.probed, member.platform = probe.request, outcome.result
            if difference := differences(member.platform, self._expected):
                raise WorkerFault(difference)
            self._roster.admit(member)
        except WorkerFault as fault:
            self._leave_out(member, str(fault))
        except WorkerGone:
            pass
        finally:
            self._examining.discard(member)

    def _leave_out(self, member: Member, reason: str) -> None:
        if not member.gone.is_set() and not self._connection.is_broken:
            self._roster.leave_out(member, reason)
            if member.has_station:
                self._do(member.close())

    def _do(self, chore: Coroutine[Any, Any, None]) -> None:
        try:
            self._chores.create_task(chore)
        except RuntimeError:  # the watch has ended, and the sweep with it
            chore.close()
