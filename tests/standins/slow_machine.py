"""A clock for the sweep's parent on which every job takes as long as it would for a large model. Nothing waits."""

import time
from dataclasses import replace
from types import SimpleNamespace

from tuner.execution.local import LocalExecutor
from tuner.measure.job_queue import JobQueue

BUILD, LOAD, RUN = 100.0, 10.0, 4.0
"""Seconds."""
_CLOCKS = ("sweep.run", "sweep.budget", "sweep.search_clock", "measure.job_queue", "measure.service")


class SlowMachine:
    def __init__(self, monkeypatch):
        self.now = 0.0
        self._jobs = {}
        clock = SimpleNamespace(monotonic=lambda: self.now, time=time.time, sleep=self._sleep)
        for module in _CLOCKS:
            monkeypatch.setattr(f"tuner.{module}.time", clock)
        submit, wait, next_outcome = LocalExecutor.submit, LocalExecutor.wait, JobQueue.next_outcome

        def recording(executor, job):
            ticket = submit(executor, job)
            self._jobs[ticket] = job
            return ticket

        def slowed(executor, seconds):
            ended = wait(executor, 0.25)
            if ended is None:
                return None
            ticket, outcome = ended
            outcome = _slowed(self._jobs[ticket], outcome)
            self.now += outcome.seconds
            return ticket, outcome

        def cut_at_the_deadline(queue):
            ended = next_outcome(queue)
            if self.now <= queue.deadline:
                return ended
            self.now = queue.deadline
            return next_outcome(queue)

        monkeypatch.setattr(JobQueue, "next_outcome", cut_at_the_deadline)
        monkeypatch.setattr(LocalExecutor, "submit", recording)
        monkeypatch.setattr(LocalExecutor, "wait", slowed)

    def _sleep(self, seconds):
        self.now += seconds


def _slowed(job, outcome):
    if job.function.endswith("trial:run"):
        shared = job.request["shared"]
        engines = 2 if job.request["against"] else 1
        pairs = int(shared["setup"]["settings"]["iterations"])
        check = RUN * (_checked_samples(shared) - _samples_not_run(outcome.result))
        timing = RUN * engines * (pairs + 2) * len(shared["mix"])
        times = {"check_seconds": check, "timing_seconds": timing, "reading_seconds": RUN, "load_seconds": LOAD}
        return replace(outcome, result=outcome.result | times, seconds=BUILD + engines * LOAD + check + timing)
    if job.function.endswith("block:run"):
        check = RUN * _checked_samples(job.request["shared"]) * job.request["check"]
        shapes = sum(map(len, job.request["mixes"]))
        return replace(outcome, seconds=2 * LOAD + check + RUN * 2 * (job.request["pairs"] + 2) * shapes)
    return replace(outcome, seconds=LOAD)


def _checked_samples(shared):
    return len(shared["plan"].get("only") or shared["plan"]["samples"])


def _samples_not_run(result):
    """A check that was stopped early took only as long as the samples that it ran."""
    return result["accuracy"]["overall"].get("not_run", 0) if result.get("accuracy") else 0
