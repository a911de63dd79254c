"""A program that copies its input to standard error, and prints the first line that holds its first argument.

A line does not count where that phrase comes straight after one of the other arguments.
"""

import contextlib
import os
import signal
import sys

_CONTEXT = 300


def complains(line: str, phrase: str, excused: frozenset[str]) -> bool:
    before, match, _ = line.partition(phrase)
    return bool(match) and not excused.intersection(before.split()[-1:])


def watch(phrase: str, excused: frozenset[str]) -> None:
    # It must outlive an interrupted or crashed builder, to pass on that builder's last words.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.write(1, b"\n")
    tail, found = "", False
    while True:
        chunk = os.read(0, 1 << 16)
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(chunk)
            sys.stderr.buffer.flush()
        if not found:
            lines = (tail + chunk.decode(errors="replace")).split("\n")
            is_cut = chunk and len(lines[-1].partition(phrase)[2]) <= _CONTEXT
            tail = lines.pop()[-3 * _CONTEXT :] if is_cut else ""
            if line := next((line for line in lines if complains(line, phrase, excused)), None):
                before, _, after = line.partition(phrase)
                os.write(1, (before[-_CONTEXT:] + phrase + after[:_CONTEXT]).encode())
                found = True
        if not chunk:
            return


if __name__ == "__main__":
    watch(sys.argv[1], frozenset(sys.argv[2:]))
