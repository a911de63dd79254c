"""trtexec's shape lists: reading them against a model's inputs, and writing them back."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from tuner.core.errors import TunerError, suggestion
from tuner.core.lists import split_pairs
from tuner.core.tensors import Shape, TensorSpec
from tuner.core.text import shorten

T = TypeVar("T")
Shapes = dict[str, Shape]
"""Each input's shape. For a shape input, its values."""

MAX_RANK = 32
_NUMBER = re.compile(r"-?[0-9]{1,18}")
_EXAMPLE_SIZE = 128
_MAX_LISTED = 12


def is_dynamic(spec: TensorSpec) -> bool:
    return spec.is_shape or static_shape(spec) is None


def static_shape(spec: TensorSpec) -> Shape | None:
    sizes = tuple(dim for dim in spec.dims or () if isinstance(dim, int))
    return sizes if sizes == spec.dims else None


def allows(spec: TensorSpec, shape: Shape) -> bool:
    """Whether the tensor's declared dimensions admit this shape."""
    if spec.dims is None:
        return True
    pairs = zip(spec.dims, shape, strict=False)
    return len(shape) == len(spec.dims) and all(dim == size for dim, size in pairs if isinstance(dim, int))


def parse_shapes(text: str | None, flag: str, inputs: Sequence[TensorSpec]) -> Shapes:
    """The shapes that a flag gives to dynamic inputs. A static input may be given its own shape."""
    if text is None or not text.strip():
        return {}
    specs = {spec.name: spec for spec in inputs}
    dynamic = [spec.name for spec in inputs if is_dynamic(spec)]
    candidates = dynamic or list(specs)
    items = []
    for name, value in split_pairs(text):
        item = shorten(value if name is None else f"{name}:{value}", 100)
        shape = _parse_sizes(value)
        if shape is None or (name is None and len(candidates) != 1):
            shown = [specs[name]] if name in specs else [specs[candidate] for candidate in candidates]
            raise TunerError(f"{flag} cannot read {item!r}. Write it as {example_flag(flag, shown)}.")
        items.append((candidates[0] if name is None else name, (item, shape)))
    shapes = {}
    for name, (item, shape) in match_names(items, list(specs), flag, "input", candidates).items():
        if problem := _misfit(specs[name], shape):
            raise TunerError(f"{flag} {item}: {problem}. Write it as {example_flag(flag, [specs[name]])}.")
        if name in dynamic:
            shapes[name] = shape
    return shapes


def _parse_sizes(text: str) -> Shape | None:
    text = text.strip().lower()
    if text in ("scalar", "[]"):
        return ()
    is_list = text.startswith("[") and text.endswith("]")
    words = [word.strip() for word in (text[1:-1].split(",") if is_list else re.split("[x×]", text))]
    return tuple(map(int, words)) if len(words) <= MAX_RANK and all(map(_NUMBER.fullmatch, words)) else None


def _misfit(spec: TensorSpec, shape: Shape) -> str | None:
    if spec.is_shape:
        count = _value_count(spec)
        if count not in (None, len(shape)):
            return f"{spec.name!r} is a shape input, so it takes its {count} values here"
        if any(abs(value) >= 2**31 for value in shape) and spec.dtype == "int32":
            return f"{spec.name!r} holds int32 values"
        return None
    if any(size < 0 for size in shape):
        return "sizes cannot be negative"
    return None if allows(spec, shape) else f"the model's input {spec.name!r} is {format_dims(spec)}"


def _value_count(spec: TensorSpec) -> int | None:
    shape = static_shape(spec)
    return None if shape is None else shape[0] if shape else 1


def match_names(
    items: Iterable[tuple[str, T]], names: Sequence[str], flag: str, role: str, for_patterns: Sequence[str]
) -> dict[str, T]:
    """Each value under the tensor that it names. A name may hold one `*`, and an exact name overrides that."""
    exact: dict[str, T] = {}
    matched: dict[str, T] = {}
    for name, value in items:
        if name in exact:
            raise TunerError(f"{flag} names {name!r} twice. Keep one.")
        if name in names:
            exact[name] = value
            continue
        head, star, tail = name.partition("*")
        hits = [hit for hit in for_patterns if star and hit.startswith(head) and hit[len(head) :].endswith(tail)]
        if not hits:
            raise unknown_name(flag, name, role, names)
        matched = dict.fromkeys(hits, value) | matched
    return matched | exact


def unknown_name(source: str, name: str, role: str, names: Sequence[str]) -> TunerError:
    return TunerError(
        f"{source} names {shorten(name, 100)!r}, which is not an {role} of the model. "
        f"Its {role}s are: {list_names(names) or 'none'}.{suggestion(name, names)}"
    )


def list_names(names: Iterable[str]) -> str:
    shown = [repr(name) for name in names]
    more = len(shown) - _MAX_LISTED
    return ", ".join(shown[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_dims(spec: TensorSpec) -> str:
    if spec.dims is None:
        return "of unknown rank"
    return f"[{', '.join('?' if dim is None else str(dim) for dim in spec.dims)}]"


def format_shapes(shapes: Mapping[str, Shape]) -> str:
    return ",".join(f"{_quote(name)}:{format_shape(shape)}" for name, shape in shapes.items())


def _quote(name: str) -> str:
    if name == name.strip() and not set(name) & set(",'\""):
        return name
    return f'"{name}"' if "'" in name else f"'{name}'"


def is_batch(spec: TensorSpec, axis: int) -> bool:
    """The axis that is named as the batch, or else the first, unless its name says that it is something else."""
    symbols = [str(dim).lower() for dim in spec.dims or ()]
    if any("batch" in symbol for symbol in symbols):
        return "batch" in symbols[axis]
    return axis == 0 and not re.search("seq|len|time|token|frame|height|width", symbols[0])


def example_flag(flag: str, specs: Iterable[TensorSpec], known: Mapping[str, Shape] | None = None) -> str:
    """A flag that can be pasted into a shell, with made-up sizes where they are not known."""
    shapes = {spec.name: (known or {}).get(spec.name) or _example(spec) for spec in specs}
    return f"{flag}={shlex.quote(format_shapes(shapes) or 'NAME:1x3')}"


def _example(spec: TensorSpec) -> Shape:
    if spec.is_shape:
        return (1,) * min(_value_count(spec) or 1, MAX_RANK)
    if spec.dims is None:
        return (1, _EXAMPLE_SIZE)
    return tuple(
        dim if isinstance(dim, int) else 1 if is_batch(spec, axis) else _EXAMPLE_SIZE
        for axis, dim in enumerate(spec.dims)
    )
