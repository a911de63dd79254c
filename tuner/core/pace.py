"""How long a loop over the samples will take, for the message of a time limit that ends it."""

import time

from tuner.core.text import duration


class Pace:
    """Made just before the first of `count` samples."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._started = time.monotonic()

    def remark(self, done: int) -> str:
        """To follow the name of a step. Empty until there is a rate."""
        if not done:
            return ""
        seconds = (time.monotonic() - self._started) * self._count / done
        return f" (all {self._count} take about {duration(seconds)})"
