import pytest

from tests.tuner.reports.caches import failed, faster, timed, write_cache

SWEEP = [
    timed("", 1.0),
    timed("-a=on", 0.8, 0.001),
    timed("-b=on", 0.5, 0.031),
    timed("-c=on", 1.25, 0.002),
    timed("-a=on -b=on", 0.4, 0.2),
    failed("-a=on -c=on", "no tactic fits node 17"),
    failed("-b=on -c=on", "no tactic fits node 230"),
    timed("-a=on -b=on -c=on", 0.1, fault="'y' holds NaN"),
]


@pytest.fixture
def finished(tmp_path):
    """Under lInf ≤ 0.01, -a=on has won. -b=on is faster and misses ε, and the fastest of all gives NaN."""
    return write_cache(tmp_path / "sweep.jsonl", SWEEP, faster(1, 1.24))


@pytest.fixture
def unfinished(tmp_path):
    return write_cache(tmp_path / "unfinished.jsonl", SWEEP)
