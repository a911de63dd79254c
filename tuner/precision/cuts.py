"""A model's heavy operators, cut into a few regions of about equal work, from its structure alone.

Stored routes name these regions, so a change to any figure here needs a migration.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from tuner.precision import names
from tuner.precision.convolution_runs import find_runs
from tuner.precision.operators import Operator
from tuner.precision.roles import Role, Work, find_roles, share_out
from tuner.precision.tables import stored_table

_MIN_REGIONS = 4
"""With fewer, one lossy layer would keep much of the model in float."""
_MAX_REGIONS = 16
"""A smaller share of a model gains less than timing can tell, and each region costs builds."""
_MAX_OF_A_KIND = 12
"""Of products or of convolutions, which leaves the other kind its `_MIN_REGIONS`."""
_UNITS_PER_REGION = 4
"""A transformer's layer has four units, so this gives as many regions as layers."""
_ENOUGH_PRODUCT_REGIONS = 7
"""Even a shallow transformer then has its three larger roles in halves, beside the fourth."""


@dataclass
class Cut:
    """A region and its parts."""

    label: str
    operators: list[Operator]
    parts: "list[Cut]" = field(default_factory=list)
    alias: str | None = None


def cut(work: Work, apart: Container[Operator] = ()) -> list[Cut]:
    """`work` has the operators in the order in which they run.

    No family changes how another is cut, and neither do the products and convolutions that are kept `apart`.
    """
    families: dict[str, dict[Operator, float]] = defaultdict(dict)
    for operator, amount in work.items():
        families[operator.family][operator] = amount
    plain = families.pop("", {})
    usual = {operator: amount for operator, amount in plain.items() if operator not in apart}
    cuts = _cut_plain(usual)
    for each in _cut_plain({operator: amount for operator, amount in plain.items() if operator in apart}):
        if any(operator.is_convolution == each.operators[0].is_convolution for operator in usual):
            _prefix(each, "other.")
        cuts.append(each)
    cuts += _cut_tables(list(families.pop("table", {})))
    for label, members in families.items():
        role = Role([[operator] for operator in members])
        share_out([role], _MIN_REGIONS, members)
        cuts += [_layers(role, label, span) for span in role.spans()]
    return cuts


def _cut_tables(lookups: Sequence[Operator]) -> list[Cut]:
    """All lookups of one table go together, since the file shrinks only once none reads the float weights."""
    by_table = defaultdict(list)
    for lookup in lookups:
        by_table[stored_table(lookup)].append(lookup)
    units = list(by_table.values())
    if len(units) > _MIN_REGIONS:
        role = Role(units, _MIN_REGIONS)
        return [_layers(role, "table", span) for span in role.spans()]
    labels = names.table_labels([unit[0] for unit in units])
    return [Cut(label, unit) for label, unit in zip(labels, units, strict=True)]


def _prefix(whole: Cut, word: str) -> None:
    whole.label = word + whole.label
    whole.alias = None
    for part in whole.parts:
        _prefix(part, word)


def _cut_plain(work: Work) -> list[Cut]:
    """The convolutions' regions, then the products'."""
    convolutions = [operator for operator in work if operator.is_convolution]
    products = [operator for operator in work if not operator.is_convolution]
    product_cuts = _cut_products(products, len(convolutions), work)
    least = _MIN_REGIONS - len(product_cuts)
    most = min(_MAX_REGIONS - len(product_cuts), _MAX_OF_A_KIND)
    paths = [names.module_path(operator) for operator in convolutions]
    convolution_cuts = [_run(convolutions, paths, run) for run in find_runs(convolutions, work, least, most)]
    return convolution_cuts + product_cuts


def _cut_products(products: Sequence[Operator], convolution_count: int, work: Work) -> list[Cut]:
    if not products:
        return []
    share = sum(work[operator] for operator in products) / (sum(work.values()) or 1)
    most = min(max(round(_MAX_REGIONS * share), _MIN_REGIONS), _MAX_OF_A_KIND)
    roles = find_roles(products, work, most)
    if _unit_count(roles) + convolution_count < _MIN_REGIONS:
        for role in roles:
            role.units = [[operator] for operator in role.operators]
    wanted = max(_unit_count(roles) // _UNITS_PER_REGION, _ENOUGH_PRODUCT_REGIONS)
    share_out(roles, min(wanted, most), work)
    cuts = []
    for role, label in zip(roles, names.labels(roles), strict=True):
        for span in role.spans():
            cuts.append(_layers(role, label.name, span))
            if label.by_shape:
                _add_aliases(cuts[-1], label.name, label.by_shape)
    return cuts


def _add_aliases(whole: Cut, name: str, alias: str) -> None:
    whole.alias = alias + whole.label.removeprefix(name)
    for part in whole.parts:
        _add_aliases(part, name, alias)


def _unit_count(roles: Sequence[Role]) -> int:
    return sum(len(role.units) for role in roles)


def _layers(role: Role, label: str, span: range) -> Cut:
    """Its parts are single units, and theirs are single products."""
    whole = Cut(label, role.within(span))
    if len(role.units) > 1:
        whole.label += _numbers(span)
    if len(span) > 1:
        for index in span:
            whole.parts.append(_layers(role, label, range(index, index + 1)))
    elif len(whole.operators) > 1:
        for index, operator in enumerate(whole.operators):
            whole.parts.append(Cut(f"{whole.label}.{index}", [operator]))
    return whole


def _run(convolutions: list[Operator], paths: list[names.ModulePath], span: range) -> Cut:
    """Its parts are single convolutions."""
    module = names.enclosing_module(paths[span.start : span.stop]) or "convs"
    whole = Cut(module + _numbers(span), convolutions[span.start : span.stop])
    if len(span) > 1:
        for index in span:
            whole.parts.append(_run(convolutions, paths, range(index, index + 1)))
    return whole


def _numbers(span: range) -> str:
    if len(span) == 1:
        return f":{span[0]}"
    return f":{span[0]}_{span[-1]}"
