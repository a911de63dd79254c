"""Evidence that TensorRT applied a route. Its setter never raises, and a bad value builds as if it were absent."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from routes import Knobs
from tuner.backends.families import native_route
from tuner.backends.trt.library import IGNORED_OPTION, Log, one_line
from tuner.core.errors import BuildError

_WATCHER = Path(__file__).with_name("output_watcher.py")
_DRAIN_SECONDS = 10


def check_values(route: Mapping[str, str], knobs: Knobs) -> None:
    """Names are left to TensorRT, which does refuse them, unless its own switch lifts that check."""
    for name, value in route.items():
        if name in knobs and not knobs[name].allows(value):
            raise BuildError(f"{name} takes {knobs[name].allowed}, not {value!r}.")


def set_route(config: Any, route: Mapping[str, str]) -> None:
    text = native_route(route)
    config.build_route = text
    if sorted(config.build_route.split()) != sorted(text.split()):
        raise BuildError(f"TensorRT did not keep the route: it reads back as {one_line(config.build_route)!r}.")


def excused_options(route: Mapping[str, str], knobs: Knobs) -> frozenset[str]:
    """Those whose loss leaves the engine the route's own: defaults, and what the environment adds to every build.

    A route can spell out 150 defaults, and one that the compiler will not take must not fail the whole sweep.
    """
    defaults = {f"{name}={knobs[name].default}" for name in route if name in knobs}
    tokens = {f"{name}={value}" for name, value in route.items()}
    return frozenset((defaults & tokens) | (set(os.environ.get("__LUNOWUD", "").split()) - tokens))


def judge(log: Log) -> tuple[str, ...]:
    """Notes on a build that had a route and gave an engine. Raises where that engine is not the route's."""
    if log.ignored_option:
        raise BuildError(f"TensorRT ignored part of the route: {one_line(log.ignored_option)}.")
    if not log.echoed_route:
        return ("TensorRT kept the route but did not log that it used it, so it may have had no effect.",)
    return ()


@contextmanager
def watching_raw_output(log: Log, excused: frozenset[str]) -> Iterator[None]:
    """Adds to `log` a complaint that the compiler prints straight to either descriptor.

    The watcher is a process, since a thread would die with a crashing builder and take its last output along.
    """
    log.excused = excused
    command = [sys.executable, "-I", "-S", str(_WATCHER), IGNORED_OPTION, *excused]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as watcher:
        assert watcher.stdin and watcher.stdout
        if not watcher.stdout.read(1):
            raise BuildError("The process that watches TensorRT's output did not start.")
        with _redirected(watcher.stdin.fileno()):
            yield
        try:
            complaint, _ = watcher.communicate(timeout=_DRAIN_SECONDS)
        except subprocess.TimeoutExpired:
            # Something that the builder started still holds the pipe open.
            watcher.kill()
            complaint, _ = watcher.communicate()
    if complaint:
        log.add(complaint.decode(errors="replace"), is_error=False)


@contextmanager
def _redirected(target: int) -> Iterator[None]:
    _flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in originals:
            os.dup2(target, descriptor)
        yield
    finally:
        _flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
