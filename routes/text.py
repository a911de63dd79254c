"""The one decoder of users' text files. It is here because every other package may import this one."""

import codecs
import json
from collections.abc import Iterator
from itertools import chain, islice

_LONGEST_MARK = 4


def decode(chunks: Iterator[bytes], errors: str = "strict") -> Iterator[str]:
    """UTF-8, or UTF-16 or UTF-32 as Windows tools save them, without the byte order mark."""
    first = b"".join(islice(chunks, _LONGEST_MARK))  # even chunks of one byte then hold all of it
    return codecs.iterdecode(chain([first], chunks), json.detect_encoding(first), errors)
