"""What a decoder's users feel of its speed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """How an engine answers the mean request."""

    first_token_ms: float
    tokens_per_second: float
    """After the first, for each sequence."""
