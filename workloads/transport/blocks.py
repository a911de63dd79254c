"""Passes over a matrix on the host, in blocks of rows: several passes over a block cost one trip to memory."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

_BLOCK_ENTRIES = 2**16
_MAX_THREADS = 4  # More would mostly wait for Python's lock.

Result = TypeVar("Result")


def map_blocks(work: Callable[[slice], Result], rows: int, columns: int) -> Iterator[Result]:
    """The results in order, so that their sum does not depend on the threads. `work` may overflow."""

    def run(top: int) -> Result:
        with np.errstate(over="ignore", invalid="ignore"):
            return work(slice(top, min(top + height, rows)))

    height = max(1, _BLOCK_ENTRIES // columns)
    if height >= rows:
        yield run(0)
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        yield from pool.map(run, range(0, rows, height))
