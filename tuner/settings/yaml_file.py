"""YAML files as people write them. Every scalar stays text, so `on` and `1e-3` mean what their setting says."""

from pathlib import Path
from typing import Any

import yaml

from tuner.core.errors import TunerError
from tuner.core.files import read_text

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
"""With every alias expanded."""
MAX_DEPTH = 20

_NULLS = ("", "~", "null", "Null", "NULL")
# LibYAML takes tabs wherever YAML allows them, which the pure Python scanner does not.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_yaml(path: Path, what: str) -> dict[str, Any]:
    """A file's top-level mapping, of text, None, lists and mappings. `what` names the file in errors."""
    text = read_text(path, what, MAX_BYTES)
    try:
        _check_size(text)
        root = yaml.compose(text, Loader=_LOADER)
        document = _Builder().build(root, 0) if root else {}
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        has_tab = "\t" in "".join(text.split("\n")[line - 1 : line])
        problem = "it has a tab, where YAML takes only spaces" if has_tab else error.problem
        raise TunerError(f"{path}, line {line}: {problem}.") from None
    except yaml.YAMLError as error:
        raise TunerError(f"The {what} {path} is not YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(document, dict):
        raise TunerError(f"The {what} {path} must hold `key: value` lines, with a space after each colon.")
    return document


def _refusal(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def _check_size(text: str) -> None:
    """On the stream of events, before the composer can recurse or fill memory."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, Loader=_LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise _refusal(f"the limits are {MAX_VALUES:,} values and {MAX_DEPTH} levels", event)


class _Builder:
    """Turns nodes into plain data, counting what aliases expand to."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > MAX_VALUES or depth > MAX_DEPTH or self._characters > 4 * MAX_BYTES:
            raise _refusal("its aliases expand past the limit on size. Write the values out", node)
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be plain text", key)
            if key.value in own:
                raise _refusal(f"the key {key.value!r} appears twice. Keep one", key)
            value = self.build(item, depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key.value] = value
        return merged | own
