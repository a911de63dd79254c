"""Waiting on pipes, sockets and blocking calls."""

import select
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any


def readable(descriptors: Iterable[int], timeout: float) -> list[int]:
    """Those with data or at their end. `select.select` would refuse a program that has 1,024 files open."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(max(0.0, timeout) * 1000)]


def in_thread(function: Callable[..., Any], *arguments: object) -> Future[Any]:
    """Unlike those of a ThreadPoolExecutor, the thread cannot keep the program from ending."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
