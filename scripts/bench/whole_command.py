"""Runs a command as a user would, for its time and peak memory."""

import statistics
import subprocess
import sys
from typing import NamedTuple

SOLVE = (sys.executable, "-m", "tuner", "workload", "solve")
# A child's peak starts from its parent's, so a small process stands between.
_WATCHER = """
import os, resource, sys, time
if cap := int(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
print(os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
"""


class Run(NamedTuple):
    """What a command printed and cost."""

    code: int
    seconds: float
    megabytes: float
    output: str
    errors: str


def run(command, stdin=None, max_bytes=0):
    words = [sys.executable, "-S", "-c", _WATCHER, str(max_bytes), *map(str, command)]
    ran = subprocess.run(words, stdin=stdin, capture_output=True, text=True, check=True)
    *lines, figures = ran.stdout.splitlines()
    code, seconds, megabytes = figures.split()
    return Run(int(code), float(seconds), float(megabytes), "\n".join(lines), ran.stderr)


def in_turns(commands, rounds):
    """For each command, its last run with the median of all its times."""
    runs = [[run(command) for command in commands] for _ in range(rounds)]
    for each in runs[-1]:
        if each.code:
            raise SystemExit(each.errors)
    medians = [statistics.median(each.seconds for each in own) for own in zip(*runs, strict=True)]
    return [last._replace(seconds=median) for last, median in zip(runs[-1], medians, strict=True)]
