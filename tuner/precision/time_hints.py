"""Each region's share of the work, and a guess at its time and size in each format, from what calibration saw."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tuner.graph.editor import attribute
from tuner.precision.formats import Formats, first_taker
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.region import KEEP, Region
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.speed import Speed

Times = dict[str, tuple[float, float]]
"""As `Region.times`."""


def total_multiplications(network: Network) -> float:
    return sum(_multiplications(network, operator) for operator in network.all_operators.values())


def with_times(regions: Iterable[Region], network: Network, formats: Formats) -> list[Region]:
    """Where nothing was measured, the regions stay as they are."""
    total = total_multiplications(network)
    if not total:
        return list(regions)
    work = {}
    times = {}
    sizes = {}
    for operator in network.all_operators.values():
        work[operator.name] = _multiplications(network, operator)
        performers = _performers(network, operator, formats)
        times[operator.name] = _times(operator, work[operator.name], formats, performers)
        sizes[operator.name] = _sizes(operator, formats, performers)
    result = []
    for region in regions:
        share = sum(work[node] for node in region.nodes) / total
        sums = {}
        total_sizes = {}
        for value in (KEEP, *formats):
            fixed = sum(times[node][value][0] for node in region.nodes)
            for_rows = sum(times[node][value][1] for node in region.nodes)
            sums[value] = (fixed, for_rows)
            total_sizes[value] = sum(sizes[node][value] for node in region.nodes)
        result.append(replace(region, share=share, times=sums, sizes=total_sizes))
    return result


def _performers(network: Network, operator: Operator, formats: Formats) -> dict[str, Rewrite]:
    """For each format that takes the operator."""
    performers = {}
    for name, rewrites in formats.items():
        taker = first_taker(rewrites, operator)
        if taker:
            performers[name] = taker.performer(network, operator)
    return performers


def _times(operator: Operator, multiplications: float, formats: Formats, performers: Mapping[str, Rewrite]) -> Times:
    weights = operator.weights_read
    rows = multiplications / weights
    elements = rows * sum(operator.channels)
    # A run's rewrites are all for one kind of device, so any of them tells its ridge.
    ridge = 0
    for rewrites in formats.values():
        for rewrite in rewrites:
            ridge = max(ridge, rewrite.speed.ridge)
    times = {KEEP: Speed(ridge).times(weights, operator.weight.dtype.bitwidth, multiplications, elements)}
    for name in formats:
        taker = performers.get(name)
        if taker:
            times[name] = taker.speed.times(weights, taker.bits_read(operator), multiplications, elements)
        else:
            times[name] = times[KEEP]
    return times


def _sizes(operator: Operator, formats: Formats, performers: Mapping[str, Rewrite]) -> dict[str, float]:
    sizes = {KEEP: operator.size * operator.weight.dtype.bitwidth / 8}
    for name in formats:
        taker = performers.get(name)
        if taker:
            sizes[name] = operator.size * taker.bits_stored(operator) / 8
        else:
            sizes[name] = sizes[KEEP]
    return sizes


def _multiplications(network: Network, operator: Operator) -> float:
    """On the largest sample."""
    rows = network.measured(operator.data).size / operator.channels[0]
    if not operator.is_convolution:
        return rows * operator.multiplications_per_row
    if operator.node.op_type == "Conv":
        return float(rows * operator.size / math.prod(attribute(operator.node, "strides", ())))
    return rows * operator.size
