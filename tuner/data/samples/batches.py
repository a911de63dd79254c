"""Running several samples as one batch.

Dynamic int8 quantisation takes one scale from a whole tensor, so a loud request coarsens the others in its batch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tuner.core.errors import EngineError
from tuner.core.shapes import is_batch
from tuner.core.tensors import Interface, Profile, Runner, Tensors, TensorSpec
from tuner.data.accuracy.losses import measure
from tuner.data.elements import Array, family
from tuner.data.samples.plan import Batch, Batches
from tuner.data.samples.store import read_inputs, read_references
from tuner.graph.onnx_files import model_nodes
from tuner.graph.outline import read_outline
from tuner.graph.wire_format import is_onnx_file

_MAX_SAMPLES = 8
_BATCH_BYTES = 2 << 20
"""Of inputs. Large samples go in pairs, so that checking takes little more memory than timing does."""
_TOTAL_BYTES, _MIN_BATCHES = 8 << 20, 2
"""Beyond these, further batches are left out, so that checking takes little more time."""
_FILLERS, _MAX_FILLED_BATCHES = 3, 4
_SAME_OUTPUT = 1e-3
"""The relL2 within which the unchanged model counts as giving the same in a batch. Float32 gives about 1e-6."""


def shares_a_scale(engine: Path) -> bool:
    """Whether the engine quantises a tensor by the range that it has at run time."""
    if not is_onnx_file(engine):
        return False
    return any(node.op_type.startswith("DynamicQuantize") for node in model_nodes(read_outline(engine)))


def plan_batches(
    interface: Interface, folder: Path, samples: Sequence[int], limits: Sequence[Profile], reference: Runner
) -> Batches:
    """Nothing, unless the unchanged model gives a sample the same outputs in a batch as it does alone.

    `limits` are the profiles, where the user has stated their largest shapes.
    """
    input_axes = _batch_axes(interface.inputs)
    if not input_axes or len(samples) < 2:
        return Batches()
    output_axes = {spec.name: 0 for spec in interface.outputs} | _batch_axes(interface.outputs)
    batches = _choose_batches(folder, samples, input_axes, limits)
    if not batches:
        return Batches()
    found = Batches(tuple(batches), input_axes, output_axes)
    pair = Batch(batches[0].samples[:2], batches[0].fillers[:1])
    outputs = dict(run_batch(reference, pair, found, folder))
    if not outputs:
        return Batches()
    for index, own in outputs.items():
        # Not the stored references, which may come from another runtime.
        alone = reference(read_inputs(folder, index))
        for name, in_batch in own.items():
            losses = measure(in_batch, alone[name])
            if losses is None or losses["relL2"] > _SAME_OUTPUT:
                return Batches()
    return found


def _batch_axes(specs: Sequence[TensorSpec]) -> dict[str, int]:
    axes: dict[str, int] = {}
    for spec in specs:
        for axis, dim in enumerate(spec.dims or ()):
            if not isinstance(dim, int) and not spec.is_shape and is_batch(spec, axis):
                axes.setdefault(spec.name, axis)
    return axes


def _choose_batches(
    folder: Path, samples: Sequence[int], axes: dict[str, int], limits: Sequence[Profile]
) -> list[Batch]:
    """Each batch has both loud and quiet samples, and the first has the loudest."""
    peaks, sizes = {}, {}
    groups: dict[object, list[int]] = defaultdict(list)
    for index in samples:
        inputs = read_inputs(folder, index)
        peaks[index] = _peak(inputs)
        sizes[index] = sum(array.nbytes for array in inputs.values())
        groups[_what_must_agree(inputs, axes)].append(index)
    loudest_first = sorted(samples, key=peaks.__getitem__, reverse=True)
    batches, filled = [], []
    for group in groups.values():
        group.sort(key=loudest_first.index)
        room = min(_MAX_SAMPLES, max(2, _BATCH_BYTES // max(1, sizes[group[0]])))
        room = min(room, _room_in_profiles(read_inputs(folder, group[0]), axes, limits))
        if room < 2:
            continue
        count = -(-len(group) // room)
        for start in range(count):
            members = tuple(group[start::count])
            if len(members) > 1:
                batches.append(Batch(members))
            else:
                others = [index for index in loudest_first if index not in members]
                filled.append(Batch(members, tuple(others[: min(_FILLERS, room - 1)])))
    batches.sort(key=lambda batch: loudest_first.index(batch.samples[0]))
    filled.sort(key=lambda batch: peaks[batch.samples[0]])
    chosen: list[Batch] = []
    total = 0
    for batch in (*batches[:1], *filled[:_MAX_FILLED_BATCHES], *batches[1:]):
        total += sizes[batch.samples[0]] * (len(batch.samples) + len(batch.fillers))
        if total <= _TOTAL_BYTES or len(chosen) < _MIN_BATCHES:
            chosen.append(batch)
    return chosen


def _peak(inputs: Tensors) -> float:
    floats = [array for array in inputs.values() if family(array.dtype) == "float" and array.size]
    return max((float(np.abs(array).max()) for array in floats), default=0.0)


def _what_must_agree(inputs: Tensors, axes: dict[str, int]) -> tuple[object, ...]:
    """The samples of a batch share their shapes, and the values of any input that has no batch axis."""
    key: list[object] = []
    for name, array in inputs.items():
        key.append(array.shape)
        if name not in axes:
            key.append(hash(array.tobytes()))
    return tuple(key)


def _room_in_profiles(inputs: Tensors, axes: dict[str, int], limits: Sequence[Profile]) -> int:
    """How many samples like this one fit in the largest batch that the user allows."""
    name, axis = next(iter(axes.items()))
    rows = max(1, inputs[name].shape[axis])
    return int(max((profile[name].max[axis] // rows for profile in limits), default=_MAX_SAMPLES))


def run_batch(run: Runner, batch: Batch, plan: Batches, folder: Path) -> Iterator[tuple[int, Tensors]]:
    """Each sample's share of the outputs. Nothing, where the samples do not run together or come apart again."""
    members = [read_inputs(folder, index) for index in batch.samples]
    for index in batch.fillers:
        filler = _fitted(read_inputs(folder, index), members[0])
        if filler is not None:
            members.append(filler)
    if len(members) < 2:
        return
    inputs = dict(members[0])
    for name, axis in plan.input_axes.items():
        inputs[name] = np.concatenate([member[name] for member in members], axis)
    try:
        outputs = run(inputs)
    except EngineError:
        # An engine may be built for the samples' own shapes. It then shares nothing between requests.
        return
    for place, index in enumerate(batch.samples):
        own = {}
        for name, reference in read_references(folder, index).tensors.items():
            share = _share_of(outputs.get(name), reference, plan.output_axes[name], place, len(members))
            if share is None:
                return
            own[name] = share
        yield index, own


def _fitted(inputs: Tensors, like: Tensors) -> "Tensors | None":
    """Cut or repeated to the other sample's shapes."""
    fitted = {}
    for name, array in inputs.items():
        if array.ndim != like[name].ndim or (like[name].size and not array.size):
            return None
        for axis, size in enumerate(like[name].shape):
            if size != array.shape[axis]:
                array = np.take(array, np.arange(size), axis, mode="wrap")
        fitted[name] = array
    return fitted


def _share_of(output: Array | None, reference: Array, axis: int, place: int, members: int) -> Array | None:
    if output is None or output.ndim != reference.ndim or not output.ndim:
        return None
    if not reference.size:
        return reference
    if output.shape[axis] != members * reference.shape[axis]:
        return None
    share = np.split(output, members, axis)[place]
    return share if share.shape == reference.shape else None
