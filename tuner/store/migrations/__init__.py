"""The only code that knows that there were older caches and route files.

A file is never rewritten. Opening one turns its `revision` into `Rules` and its settings into today's, so that it
reports what it always did. A sweep that goes on from it appends a `Renewal` row, and measures again whatever
`results.py` does not trust.

A release that changes how losses are judged, how regions are cut or what a format converts takes three steps:

1. Raise `REVISION` in `revisions.py`, and give the last one its `Rules`.
2. Add there the value that keeps an older file's meaning, for each setting whose default has changed.
3. Store examples of the last release's files under `tests/fixtures`.
"""
