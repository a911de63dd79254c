"""Reading a page's commands, and holding the output that it shows against what they print.

A `text` block shows the output of the last `sh` or `python` block before it. That output came from a real model, and
the tests run a tiny one, so the words must agree and the figures need not.
"…" stands for text that is left out.
"""

import re
from dataclasses import dataclass

_BLOCK = re.compile(r"^```(sh|python|text|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_ROWS_ABOUT_THE_MODEL = ("Changes", "Route", "Recipes", "Layers")
"""They name regions and formats, so only their labels are compared."""
_ROWS_OF_SOME_SWEEPS = ("Other ε", "Shapes")
"""A few trials of a tiny model may give none."""
_TRIAL = re.compile(r"trial [1-9]\d* +(ok|inaccurate|duplicate) ")


@dataclass
class Example:
    language: str
    code: str
    shown: str = ""

    @property
    def commands(self):
        return self.code.replace("\\\n", " ").splitlines()


def examples(page):
    """`console` blocks need a GPU, a cluster or a download, so they and their output are left out."""
    found = []
    for language, text in _BLOCK.findall(page.read_text()):
        if language != "text":
            found.append(Example(language, text))
        elif found:
            found[-1].shown += text
    return [example for example in found if example.language != "console"]


def lines_not_printed(shown, printed):
    words = _without_figures(printed)
    missing = []
    for line in _lines_to_find(shown):
        if not all(_without_figures(part) in words for part in line.split("…")):
            missing.append(line)
    return missing


def _lines_to_find(shown):
    row_indent = None
    for line in shown.splitlines():
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        if row_indent is not None and indent > row_indent:
            continue
        label = text.partition("  ")[0]
        row_indent = None
        if label in _ROWS_OF_SOME_SWEEPS:
            row_indent = indent
        elif label in _ROWS_ABOUT_THE_MODEL:
            row_indent = indent
            yield label
        elif _TRIAL.match(text):
            yield "trial 1"
        else:
            yield text


def _without_figures(text):
    text = re.sub(r"-?\d+([.,:]\d+)*(e[-+]\d+)?", "0", text)
    text = re.sub(r"0 (KiB|MiB|s|minutes)\b", "0", text)
    # The tests end a search by its number of trials, since time varies.
    text = text.replace("--maxTrials ended", "--tuningTimeOut ended")
    return " ".join(text.split())
