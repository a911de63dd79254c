"""Each region's share of the work, and a guess at its time in each format, from the sizes that calibration saw."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tuner.graph.editor import attribute
from tuner.precision.formats import Formats, first_taker
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.region import KEEP, Region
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
    for operator in network.all_operators.values():
        work[operator.name] = _multiplications(network, operator)
        times[operator.name] = _times(operator, work[operator.name], formats)
    result = []
    for region in regions:
        share = sum(work[node] for node in region.nodes) / total
        sums = {}
        for value in (KEEP, *formats):
            fixed = sum(times[node][value][0] for node in region.nodes)
            for_rows = sum(times[node][value][1] for node in region.nodes)
            sums[value] = (fixed, for_rows)
        result.append(replace(region, share=share, times=sums))
    return result


def _times(operator: Operator, multiplications: float, formats: Formats) -> Times:
    rows = multiplications / operator.size
    elements = rows * sum(operator.channels)
    # A run's rewrites are all for one kind of device, so any of them tells its ridge.
    ridge = 0
    for rewrites in formats.values():
        for rewrite in rewrites:
            ridge = max(ridge, rewrite.speed.ridge)
    times = {KEEP: Speed(ridge).times(operator.size, operator.weight.dtype.bitwidth, multiplications, elements)}
    for name, rewrites in formats.items():
        taker = first_taker(rewrites, operator)
        if taker:
            times[name] = taker.speed.times(operator.size, taker.element.bitwidth, multiplications, elements)
        else:
            times[name] = times[KEEP]
    return times


def _multiplications(network: Network, operator: Operator) -> float:
    """On the largest sample."""
    rows = network.measured(operator.data).size / operator.channels[0]
    if not operator.is_convolution:
        return rows * operator.multiplications_per_row
    if operator.node.op_type == "Conv":
        return float(rows * operator.size / math.prod(attribute(operator.node, "strides", ())))
    return rows * operator.size
