"""trtexec's `name:value,name:value` lists."""

from tuner.core.errors import TunerError

_QUOTES = "'\""


def split_pairs(text: str) -> list[tuple[str | None, str]]:
    """Each item's name (None where it has none) and value.

    An item splits at its last colon, so `in:0:1x3` names `in:0`. Quotes protect colons and commas, and brackets
    protect commas, as in `x:[1,4]`.
    """
    pairs: list[tuple[str | None, str]] = []
    start, colon, depth, quote = 0, -1, 0, ""
    for at, char in enumerate(text):
        if quote:
            quote = "" if char == quote else quote
        elif char in _QUOTES and not text[max(start, colon + 1) : at].strip():
            quote = char
        elif char in "[]":
            depth = max(0, depth + (1 if char == "[" else -1))
        elif char == ":":
            colon, depth = at, 0
        elif char == "," and not depth:
            pairs.append(_pair(text, start, colon, at))
            start = at + 1
    if quote:
        raise TunerError(f"A quote is not closed in {text[:200]!r}. Write it as 'in:0':value.")
    if text[start:].strip() or not pairs:
        pairs.append(_pair(text, start, colon, len(text)))
    return pairs


def _pair(text: str, start: int, colon: int, end: int) -> tuple[str | None, str]:
    if colon < start:
        return None, _unquote(text[start:end])
    return _unquote(text[start:colon]), _unquote(text[colon + 1 : end])


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] in _QUOTES and text[-1] == text[0] else text
