"""A program that copies its input to standard error, and prints the first line that holds its argument."""

import contextlib
import os
import signal
import sys

_CONTEXT = 300


def watch(phrase: bytes) -> None:
    # It must outlive an interrupted or crashed builder, to pass on that builder's last words.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.write(1, b"\n")
    tail, found = b"", False
    while True:
        chunk = os.read(0, 1 << 16)
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(chunk)
            sys.stderr.buffer.flush()
        if not found:
            tail += chunk
            before, match, after = tail.partition(phrase)
            found = bool(match) and (b"\n" in after or len(after) > _CONTEXT or not chunk)
            if found:
                os.write(1, before.rpartition(b"\n")[2][-_CONTEXT:] + match + after.partition(b"\n")[0][:_CONTEXT])
            tail = tail[-3 * _CONTEXT :]
        if not chunk:
            return


if __name__ == "__main__":
    watch(sys.argv[1].encode())
