"""What is worth saying about the references before a sweep relies on them."""

import hashlib
from collections import defaultdict

import numpy as np

from tuner.core.tensors import Tensors
from tuner.data.accuracy.rules import is_ignored
from tuner.data.elements import Array, bytes_of, family
from tuner.data.names import brief_names
from tuner.data.options import DataOptions

_ADVICE = {
    "holds NaN or infinity": "A route must give the same there. Check the inputs.",
    "is empty": "It says little of a route's accuracy there. Use inputs that fill it.",
    "is constant": "It says little of a route's accuracy there. Use real inputs and trained weights.",
}


def digest(array: Array) -> tuple[object, ...]:
    """Equal for tensors that are the same bit for bit."""
    is_text = family(array.dtype) == "text"
    content = repr(array.tolist()).encode() if is_text else bytes_of(np.asarray(array, order="C"))
    return array.shape, hashlib.sha256(content).digest()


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

    def add(self, inputs: Tensors, references: Tensors) -> None:
        self._samples += 1
        self._distinct_inputs.add(tuple(map(digest, inputs.values())))
        found = set()
        for name, array in references.items():
            if is_ignored(self._settings, name):
                continue
            if problem := _problem(array):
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

    def notes(self) -> list[str]:
        notes = [
            f"The reference for {brief_names(self._outputs[problem])} {problem} "
            f"on {self._counts[problem]} of {self._samples} samples. {advice}"
            for problem, advice in _ADVICE.items()
            if problem in self._counts
        ]
        fixed = [name for name, seen in self._digests.items() if len(seen) == self._samples and len(set(seen)) == 1]
        if fixed and len(self._distinct_inputs) > 1:
            notes.append(
                f"The reference for {brief_names(fixed)} is constant from sample to sample, "
                "so it says little of a route's accuracy."
            )
        if self._unsteady:
            notes.append(
                f"The reference for {brief_names(self._unsteady)} differs between two runs, so even the default route "
                "may miss ε. Export the model without what makes it vary, or ignore that output."
            )
        return notes


def _problem(array: Array) -> str | None:
    if not array.size:
        return "is empty"
    if family(array.dtype) in ("float", "complex") and not np.isfinite(array).all():
        return "holds NaN or infinity"
    return "is constant" if array.size > 1 and (array == array.flat[0]).all() else None
