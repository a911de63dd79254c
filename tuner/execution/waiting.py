"""Waiting on pipes and sockets."""

import select
from collections.abc import Iterable


def readable(descriptors: Iterable[int], timeout: float) -> list[int]:
    """Those with data or at their end. `select.select` would refuse a program that has 1,024 files open."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(max(0.0, timeout) * 1000)]
