"""Which input marks padding, which way round it does so, and which positions of an output it covers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.shapes import format_dims, unknown_name
from tuner.core.tensors import Interface, Shape, Tensors, TensorSpec
from tuner.data.accuracy.layout import Mask
from tuner.data.elements import Array, family

_MASK_NAME = re.compile(r"mask(?!ed)", re.IGNORECASE)
_ATTENTION_MASK_NAME = re.compile(r"attention|attn|input_mask", re.IGNORECASE)
_PADDING_NAME = re.compile(r"pad", re.IGNORECASE)
_ADDITIVE = -100
"""An additive mask holds this or less at the padding. The usual values are -1e4 and -inf."""


def kept_positions(values: Array, mask: Mask, shape: Shape) -> Array | None:
    """None where an output of this shape does not start with the mask's axes. Its axes of one may be dropped."""
    keep: Array = np.asarray((values == 0) == mask.keeps_zeros)
    is_for_attention = keep.ndim == 4 and keep.shape[1] == 1 and keep.shape[2] == keep.shape[3]
    if is_for_attention and keep.shape[:1] + keep.shape[2:] != shape[:3] and keep.shape != shape[:4]:
        # It has a row for each query. A position is padding where no query attends to it.
        keep = np.asarray(keep.any(axis=2))
    while keep.shape != shape[: keep.ndim] and 1 in keep.shape[1:]:
        keep = keep.squeeze(max(axis for axis, size in enumerate(keep.shape) if size == 1))
    if not keep.ndim or keep.shape != shape[: keep.ndim]:
        return None
    return keep


@dataclass
class _Candidate:
    """An input that may be the mask, with what the samples have shown of it."""

    spec: TensorSpec
    outputs: tuple[str, ...]
    may_cover: bool = False
    is_additive: bool = False
    has_zeros: bool = False
    has_others: bool = False
    """It holds something other than 0."""
    is_one_run: bool = True
    """Each row changes at most once, as it does where padding fills one end."""
    starts: set[bool] = field(default_factory=set)
    """Whether rows start with 0."""
    is_sequence: bool = True

    def add(self, values: Array) -> None:
        is_zero = np.atleast_1d(values == 0)
        self.is_additive |= bool((values.astype(np.float64) <= _ADDITIVE).any())
        self.has_zeros |= bool(is_zero.any())
        self.has_others |= not is_zero.all()
        self.is_one_run &= bool((np.count_nonzero(np.diff(is_zero), axis=-1) <= 1).all())
        self.is_one_run &= len(np.unique(values.astype(np.float64))) <= 2
        self.starts.update(is_zero[..., :1].reshape(-1).tolist())
        self.is_sequence &= values.ndim > 1 and values.size == len(values) * max(values.shape[1:])

    @property
    def mask(self) -> Mask:
        # PyTorch's padding masks are true at the padding. Some others have the same name, and start with what counts.
        marks_padding = bool(_PADDING_NAME.search(self.spec.name)) and True in self.starts
        return Mask(self.spec.name, self.outputs, keeps_zeros=self.is_additive or marks_padding)

    @property
    def is_surely_padding(self) -> bool:
        """Whether it may be applied unasked. A mask of another kind, or read the wrong way round, would hide errors."""
        if not (self.may_cover and self.has_zeros and self.has_others and self.is_one_run and self.is_sequence):
            return False
        if self.is_additive or _ATTENTION_MASK_NAME.search(self.spec.name):
            return True
        return self.starts == {self.mask.keeps_zeros}


class MaskFinder:
    """Watches the samples go by, and then says which mask applies: the one that is named, or one that pads."""

    def __init__(self, interface: Interface, named: str | None) -> None:
        self._named = named
        self._candidates: dict[str, _Candidate] = {}
        for spec in interface.inputs:
            if spec.name == named or (named is None and _MASK_NAME.search(spec.name)):
                outputs = [each.name for each in interface.outputs if _may_share_axes(spec, each, named is not None)]
                self._candidates[spec.name] = _Candidate(spec, tuple(outputs))
        if named is not None and not self._candidates:
            raise unknown_name("--accuracyMask", named, "input", [spec.name for spec in interface.inputs])

    def add(self, inputs: Tensors, shapes: Mapping[str, Shape | None]) -> None:
        """`shapes` are the outputs', where they are known."""
        for name, candidate in self._candidates.items():
            values = inputs[name]
            if family(values.dtype) not in ("bool", "integer", "float"):
                continue
            candidate.add(values)
            for output in candidate.outputs:
                shape = shapes[output]
                if shape is None or _covers(values, candidate.mask, shape):
                    candidate.may_cover = True

    def mask(self) -> Mask | None:
        if self._named is not None:
            return self._named_mask(self._candidates[self._named])
        found = [candidate.mask for candidate in self._candidates.values() if candidate.is_surely_padding]
        # Of an encoder's mask and a decoder's, either may have an output's length by chance.
        if len(found) != 1 or len(self._candidates) > 1:
            return None
        return found[0]

    def _named_mask(self, candidate: _Candidate) -> Mask:
        if not candidate.may_cover:
            raise TunerError(
                f"--accuracyMask {self._named!r} is {format_dims(candidate.spec)}, and no output starts with "
                "those axes, so it would leave nothing out. Drop the flag, or name another input."
            )
        mask = candidate.mask
        if mask.keeps_zeros and not candidate.has_zeros:
            raise TunerError(f"--accuracyMask {self._named!r} pads every position. Name an input that is 0 elsewhere.")
        if not mask.keeps_zeros and not candidate.has_others:
            raise TunerError(
                f"--accuracyMask {self._named!r} is 0 everywhere, so it marks no padding apart from the rest. "
                "Drop the flag, or name another input."
            )
        return mask


def _covers(values: Array, mask: Mask, shape: Shape) -> bool:
    """An output's classes may stand between the batch and the mask's other axes."""
    without_classes = shape[:1] + shape[2:] if len(shape) > 3 else shape
    return any(kept_positions(values, mask, each) is not None for each in (shape, without_classes))


def _may_share_axes(mask: TensorSpec, output: TensorSpec, is_named: bool) -> bool:
    """False where sizes could match only by chance, as two classes do with two tokens."""
    mask_dims, output_dims = mask.dims or (), output.dims or ()
    for ours, theirs in zip(mask_dims[1:], output_dims[1:], strict=False):
        if isinstance(theirs, int) and not isinstance(ours, int):
            return False
    is_fixed_row = len(output_dims) == 2 and isinstance(output_dims[1], int)
    return is_named or not is_fixed_row
