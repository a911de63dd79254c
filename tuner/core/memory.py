"""Giving freed memory back to the system."""

import ctypes
import gc


def release_freed() -> None:
    """glibc keeps what a conversion or a parser has freed, which can be as much as the model, while engines load."""
    gc.collect()  # a graph's nodes refer to each other, and hold its weights
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)
