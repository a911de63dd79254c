"""What is worth saying about the references before a sweep relies on them."""

import hashlib
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.tensors import Tensors
from tuner.data.accuracy.rules import is_ignored
from tuner.data.elements import Array, bytes_of, family
from tuner.data.names import brief_names
from tuner.data.options import DataOptions

_NOT_FINITE = "holds NaN or infinity"
_ADVICE = {
    _NOT_FINITE: "A route must give the same there. Check the inputs.",
    "is empty": "It says little of a route's accuracy there. Use inputs that fill it.",
    "is constant": "It says little of a route's accuracy there. Use real inputs and trained weights.",
}


def digest(array: Array) -> tuple[object, ...]:
    """Equal for tensors that are the same bit for bit."""
    if family(array.dtype) == "text":
        return array.shape, hashlib.sha256(repr(array.tolist()).encode()).digest()
    return array.shape, hashlib.sha256(bytes_of(np.asarray(array, order="C"))).digest()


class Findings:
    """Watches the references go by for signs that they cannot judge a route."""

    def __init__(self, settings: DataOptions) -> None:
        self._settings = settings
        self._samples = 0
        self._outputs: dict[str, dict[str, None]] = defaultdict(dict)
        self._counts: dict[str, int] = defaultdict(int)
        self._digests: dict[str, list[object]] = defaultdict(list)
        self._distinct_inputs: set[object] = set()
        self._unsteady: dict[str, None] = {}
        self._names: dict[str, None] = {}
        self._filled: set[str] = set()
        """The outputs that have elements on some sample."""
        self._telling: set[str] = set()
        """The outputs whose reference, on some sample, could show an error."""
        self._lost: dict[str, int] = {}
        """For each output, the first sample on which it is NaN throughout."""

    def add(self, inputs: Tensors, references: Tensors) -> None:
        self._samples += 1
        self._distinct_inputs.add(tuple(map(digest, inputs.values())))
        found = set()
        for name, array in references.items():
            if is_ignored(self._settings, name):
                continue
            self._names[name] = None
            problem = _problem(array)
            if array.size:
                self._filled.add(name)
            elif any(other.size for other in references.values()):
                continue  # a step of a merged decoder gives only the outputs of its own branch
            if problem is None or (problem == _NOT_FINITE and np.isfinite(array).any()):
                self._telling.add(name)
            if problem == _NOT_FINITE and np.isnan(array).all():
                self._lost.setdefault(name, self._samples - 1)
            if problem:
                self._outputs[problem][name] = None
                found.add(problem)
            elif array.ndim or family(array.dtype) != "text":  # a map's keys are meant to stay
                self._digests[name].append(digest(array))
        for problem in found:
            self._counts[problem] += 1

    def add_rerun(self, first: Tensors, second: Tensors) -> bool:
        """Returns whether the two runs differ."""
        names = (name for name in first if name in second and not is_ignored(self._settings, name))
        differing = [name for name in names if digest(first[name]) != digest(second[name])]
        self._unsteady |= dict.fromkeys(differing)
        return bool(differing)

    def leave_out(self, caches: Collection[str]) -> None:
        """A cache varies whatever the answer is, and is rightly empty in the steps that do not fill it."""
        for name in caches:
            self._names.pop(name, None)
            self._telling.discard(name)

    def check(self) -> None:
        """Refuse to trade accuracy on references that could not show any loss."""
        if not self._settings.tune_precision or not self._names:
            return
        if not self._telling - set(self._fixed_outputs()):
            raise TunerError(
                f"On every sample the reference for {brief_names(self._names)} is empty, constant or not a number, "
                "so a ruined engine could pass. Give real inputs with --loadInputs, and a model with trained weights."
            )
        for name, index in self._lost.items():
            raise TunerError(
                f"On sample {index}, the unchanged model gives only NaN for {name!r}, so every route would seem "
                "exact there. Mend or remove that sample."
            )

    def _fixed_outputs(self) -> list[str]:
        """Those that stay the same though the inputs change."""
        if len(self._distinct_inputs) < 2:
            return []
        return [name for name, seen in self._digests.items() if len(seen) == self._samples and len(set(seen)) == 1]

    def notes(self) -> list[str]:
        notes = []
        for problem, advice in _ADVICE.items():
            if problem in self._counts:
                notes.append(
                    f"The reference for {brief_names(self._outputs[problem])} {problem} "
                    f"on {self._counts[problem]} of {self._samples} samples. {advice}"
                )
        never_filled = [name for name in self._names if name not in self._filled]
        if never_filled and "is empty" not in self._counts:
            notes.append(
                f"The reference for {brief_names(never_filled)} is empty on every sample, so no route is checked there."
            )
        fixed = self._fixed_outputs()
        if fixed:
            notes.append(
                f"The reference for {brief_names(fixed)} is constant from sample to sample, "
                "so it says little of a route's accuracy."
            )
        return notes + self.unsteady_notes()

    def unsteady_notes(self) -> list[str]:
        if not self._unsteady:
            return []
        return [
            f"The reference for {brief_names(self._unsteady)} differs between two runs, so even the default route "
            "may miss ε. Export the model without what makes it vary, or ignore that output."
        ]


def _problem(array: Array) -> str | None:
    if not array.size:
        return "is empty"
    if family(array.dtype) in ("float", "complex") and not np.isfinite(array).all():
        return _NOT_FINITE
    if array.size > 1 and (array == array.flat[0]).all():
        return "is constant"
    return None
