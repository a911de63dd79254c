"""Which positions of which outputs a mask covers, and whether samples are padded without one being named."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping

from tuner.core.errors import TunerError
from tuner.core.shapes import format_dims, unknown_name
from tuner.core.tensors import Interface, Shape, Tensors, TensorSpec
from tuner.data.elements import Array, family

# PyTorch's padding masks mark what to leave out, so --accuracyMask would keep just the padding.
_MASK = re.compile(r"(?<!padding_)mask(?!ed)", re.IGNORECASE)


def kept_positions(mask: Array, shape: Shape) -> Array | None:
    """None where an output of this shape does not start with the mask's axes. Its axes of one may be dropped."""
    sizes = list(mask.shape)
    while len(sizes) > 1 and tuple(sizes) != shape[: len(sizes)] and 1 in sizes[1:]:
        del sizes[max(axis for axis, size in enumerate(sizes) if size == 1)]
    if not sizes or tuple(sizes) != shape[: len(sizes)]:
        return None
    keep: Array = (mask != 0).reshape(sizes)
    return keep


def _may_share(mask: TensorSpec, output: TensorSpec) -> bool:
    """False where sizes could match only by chance, as two classes do with two tokens."""
    pairs = zip((mask.dims or ())[1:], (output.dims or ())[1:], strict=False)
    return not any(isinstance(theirs, int) and not isinstance(ours, int) for ours, theirs in pairs)


class Padding:
    """Watches the samples go by for zeros in masks that cover an output."""

    def __init__(self, interface: Interface, named: str | None) -> None:
        masks = {spec.name: spec for spec in interface.inputs if spec.name == named or _MASK.search(spec.name)}
        if named is not None and named not in masks:
            raise unknown_name("--accuracyMask", named, "input", [spec.name for spec in interface.inputs])
        self._named, self._masks = named, masks
        self._outputs = {
            name: [output.name for output in interface.outputs if _may_share(mask, output)]
            for name, mask in masks.items()
        }
        self._samples, self._may_cover = 0, False
        self._kept: Counter[str] = Counter()
        self._padded: Counter[str] = Counter()

    @property
    def maskable(self) -> tuple[str, ...]:
        return () if self._named is None else tuple(self._outputs[self._named])

    def add(self, inputs: Tensors, shapes: Mapping[str, Shape | None]) -> None:
        """`shapes` are the outputs', where they are known."""
        self._samples += 1
        for name, outputs in self._outputs.items():
            mask, known = inputs[name], [shape for output in outputs if (shape := shapes[output]) is not None]
            if family(mask.dtype) not in ("bool", "integer", "float"):
                continue
            covers = any(kept_positions(mask, shape) is not None for shape in known)
            self._may_cover |= name == self._named and (covers or len(known) < len(outputs))
            self._kept[name] += bool(mask.any())
            self._padded[name] += covers and not mask.all() and bool(mask.any() and ((mask == 0) | (mask == 1)).all())

    def check(self) -> None:
        if self._named is None:
            return
        if not self._may_cover:
            raise TunerError(
                f"--accuracyMask {self._named!r} is {format_dims(self._masks[self._named])}, and no output starts with "
                "those axes, so it would leave nothing out. Drop the flag, or name another input."
            )
        if not self._kept[self._named]:
            raise TunerError(
                f"--accuracyMask {self._named!r} is 0 everywhere, so nothing would be checked. "
                "Name an input that is 0 just at the padding."
            )

    def notes(self) -> list[str]:
        return [
            f"{count} of {self._samples} samples are padded, and the loss counts the padding. "
            f"Leave it out with --accuracyMask {shlex.quote(name)}."
            for name, count in self._padded.most_common(1)
            if count and self._named is None
        ]
