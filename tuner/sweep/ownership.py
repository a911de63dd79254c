"""Which of the files at a sweep's stored paths are still its own."""

import glob
import os
import re
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.settings.paths import output_paths
from tuner.store.history import History
from tuner.store.reading import read_cache
from tuner.store.route_file import read_route, rounded

_SET_ASIDE = re.compile(r"(.+)\.([1-9][0-9]*)")


def recorded_digests(history: History, flag: str) -> set[str] | None:
    """Of what the sweep last wrote for that flag, or was last told to replace. None where it has no record."""
    for row in reversed(history.delivered):
        if row.flag == flag:
            return set(row.files.values())
    return None


def is_own(history: History, flag: str, file: Path) -> bool:
    digests = recorded_digests(history, flag)
    if digests is None and flag == "--saveRoute":
        return _has_its_timings(history, file)
    if digests is None and flag == "--saveModel":
        digests = {history.header.fingerprint.get("model", "").removeprefix("sha256:")}
    if flag == "--saveEngine":
        digests = _winners_digests(history) | (digests or set())
    return sha256(file) in (digests or ())


def is_superseded(history: History, flag: str) -> bool:
    """Whether the cache was set aside for a sweep that writes to the same path.

    Digests cannot tell: two sweeps that both keep the default deliver the same bytes.
    """
    own = output_paths(history.settings).get(flag)
    for cache in _later_caches(history.path):
        try:
            theirs = output_paths(read_cache(cache).settings).get(flag)
        except TunerError:
            continue
        if own and theirs and os.path.realpath(own) == os.path.realpath(theirs):
            return True
    return False


def _later_caches(cache: Path) -> list[Path]:
    """For `m.2.jsonl`, these are `m.jsonl`, `m.3.jsonl` and so on."""
    aside = _SET_ASIDE.fullmatch(cache.stem)
    if aside is None:
        return []
    stem, number = aside[1], int(aside[2])
    later = [cache.with_name(stem + cache.suffix)]
    for path in cache.parent.glob(f"{glob.escape(stem)}.*{glob.escape(cache.suffix)}"):
        other = _SET_ASIDE.fullmatch(path.stem)
        if other and other[1] == stem and int(other[2]) > number:
            later.append(path)
    return [path for path in later if path.is_file()]


def _winners_digests(history: History) -> set[str]:
    """An engine needs no record of its own, since its trial holds its digest."""
    digests: set[str] = set()
    for results in history.results, history.earlier_results:
        winners = [result.winner for result in results if result.winner is not None]
        if winners:
            digests.update(history.by_iter[winners[-1]].trial.engine_files.values())
    return digests


def _has_its_timings(history: History, route_file: Path) -> bool:
    """No other sweep would have measured the very same times."""
    try:
        measured = read_route(route_file).measured
    except TunerError:
        return False
    for result in [*history.earlier_results, *history.results]:
        for time_ms in result.time_ms, result.default_time_ms:
            if time_ms and rounded(time_ms) == measured.time_ms:
                return True
    return False
