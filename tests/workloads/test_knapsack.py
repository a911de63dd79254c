import contextlib
import csv
import itertools
import json
import random
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from tests.workloads.engines import plain_factory, route
from workloads import catalog, memory
from workloads.errors import WorkloadError
from workloads.knapsack import rows, search, solvers
from workloads.knapsack.budget import Budget, read_budget
from workloads.knapsack.budget_solver import solve_budget
from workloads.knapsack.formulations import SHIFT
from workloads.knapsack.instance import Instance, generate, read
from workloads.knapsack.relaxation import by_efficiency
from workloads.knapsack.short_search import expanded
from workloads.knapsack.solvers import METHODS, solve

QUICK = route(shift="slice")
EXACT = ("hirschberg", "table", "ilp")


def value(instance, method="hirschberg", how=QUICK, factory=plain_factory):
    items, optimal = solve(instance, factory, how, method)
    assert optimal
    assert items == sorted(set(items))
    assert sum(instance.weights[item] for item in items) <= instance.capacity
    return instance.value_of(items)


def best_by_enumeration(instance):
    items = range(len(instance.values))
    choices = (choice for count in range(len(items) + 1) for choice in itertools.combinations(items, count))
    return max(instance.value_of(choice) for choice in choices if instance.weight_of(choice) <= instance.capacity)


def tiny_instances(count, max_value=9, max_weight=8):
    draw = random.Random(0).randint
    for _ in range(count):
        items = range(draw(0, 8))
        yield Instance(
            [draw(0, max_value) for _ in items], [draw(0, max_weight) for _ in items], draw(0, 2 * max_weight)
        )


@pytest.mark.parametrize(("listing", "count"), [("optima.csv", 31), ("kplib_optima_computed.csv", 12)])
def test_every_listed_optimum_is_reached(shared_data, listing, count):
    folder = shared_data / "knapsack"
    rows = list(csv.DictReader((folder / listing).read_text().splitlines()))
    assert len(rows) == count
    for row in rows:
        assert round(value(read(folder / row["instance"])), 4) == Fraction(row["optimum"]), row


@pytest.mark.parametrize("method", EXACT)
def test_exact_methods_agree_with_enumeration(method):
    for instance in tiny_instances(40):
        assert value(instance, method) == best_by_enumeration(instance), instance


def best_by_one_row(instance):
    row = np.zeros(instance.capacity + 1, instance.value_type())
    for weight, worth in zip(instance.weights, instance.values, strict=True):
        rows.advance(row, weight, worth)
    return row[-1]


VALUES_BY_CLASS = {
    "uncorrelated": lambda weight, draw: draw(1, 60),
    "weakly correlated": lambda weight, draw: max(0, weight + draw(-6, 6)),
    "strongly correlated": lambda weight, draw: weight + 6,
    "inverse": lambda weight, draw: max(0, weight - 6),
    "subset sum": lambda weight, draw: weight,
    "profit ceiling": lambda weight, draw: 3 * -(-weight // 3),
    "near the limit of int64": lambda weight, draw: weight * 2**50 + draw(0, 2**48),
    "beyond int64": lambda weight, draw: weight * 10**20 + draw(0, 3),
}


@pytest.mark.parametrize("kind", VALUES_BY_CLASS)
@pytest.mark.parametrize("first_core", [1, 24])
def test_the_bounds_never_shut_out_the_optimum(monkeypatch, kind, first_core):
    monkeypatch.setattr(search, "_FIRST_CORE", first_core)
    monkeypatch.setattr(solvers, "_MAX_EXPANDED_ITEMS", 0)
    draw = random.Random(0).randint
    for _ in range(60):
        monkeypatch.setattr(search, "_SMALL_TABLE_CELLS", 2 ** draw(0, 12))
        weights = [draw(0, 60) for _ in range(draw(2, 120))]
        values = [VALUES_BY_CLASS[kind](weight, draw) for weight in weights]
        instance = Instance(values, weights, draw(1, sum(weights) + 1) // draw(1, 4))
        assert value(instance) == best_by_one_row(instance), instance


@pytest.mark.parametrize("kind", VALUES_BY_CLASS)
def test_the_expanding_core_claims_the_optimum_only_where_it_has_it(kind):
    draw, claims = random.Random(0).randint, set()
    for _ in range(60):
        weights = [draw(0, 30) for _ in range(draw(2, 40))]
        values = [VALUES_BY_CLASS[kind](weight, draw) for weight in weights]
        _, instance = Instance(values, weights, draw(0, sum(weights))).reduced()
        if sum(instance.weights) > instance.capacity:
            best = best_by_one_row(instance)
            assert value(instance) == best * instance.value_unit, instance
            for max_states in (0, 3, 30, 10**6):
                items, optimal = expanded(instance, by_efficiency(instance).tolist(), [], max_states)
                assert sum(instance.weights[item] for item in items) <= instance.capacity, instance
                assert optimal or max_states < 10**6, instance
                assert not optimal or sum(instance.values[item] for item in items) == best, instance
                claims.add(optimal)
    assert claims == {False, True}


def test_a_small_easy_instance_needs_no_row(monkeypatch):
    instance = generate(100, 1000, seed=0)
    best = best_by_one_row(instance)
    monkeypatch.setattr(rows, "advance", lambda *_: pytest.fail("A row was computed."))
    assert value(instance) == best


def beyond_the_bounds(items, capacity):
    """Even weights under an odd capacity, so that no choice meets the bound. One odd item hides the common factor."""
    weights = [2 * weight for weight in generate(items, 0, seed=1).weights]
    return Instance([*weights, 1], [*weights, 999], capacity | 1)


@pytest.mark.parametrize("shift", SHIFT.values)
@pytest.mark.parametrize("method", ["hirschberg", "table"])
def test_every_shift_solves_a_hard_instance_with_one_engine(monkeypatch, method, shift):
    monkeypatch.setattr(rows, "_MIN_ENGINE_CELLS", 0)
    instance, runs = beyond_the_bounds(400, 5000), []

    def factory(model):
        runs.append(0)
        engine = plain_factory(model)
        return lambda inputs: runs.append(1) or engine(inputs)

    assert value(instance, method, route(shift=shift, unroll=2), factory) == best_by_one_row(instance)
    assert runs.count(0) == 1 < runs.count(1)


def test_an_engines_rows_equal_numpys_where_losses_cut_them_short(monkeypatch):
    monkeypatch.setattr(rows, "_MIN_ENGINE_CELLS", 0)
    weights, losses = np.random.default_rng(0).integers(0, 100, (2, 300), np.int32)
    arguments = (weights * 3, np.sort(losses), 100, 3000)
    expected = rows.Rows().cheapest(*arguments)
    assert 0 < np.count_nonzero(expected) < len(expected)
    for shift in SHIFT.values:
        np.testing.assert_array_equal(rows.Rows(plain_factory, route(shift=shift)).cheapest(*arguments), expected)


@pytest.mark.parametrize("kind", ["uncorrelated", "weakly correlated", "strongly correlated", "subset sum"])
def test_the_bounds_spare_nearly_all_of_the_table(monkeypatch, kind):
    draw, cells, advance = random.Random(0).randint, [], rows.advance
    weights = [draw(1, 1000) for _ in range(3000)]
    instance = Instance([VALUES_BY_CLASS[kind](weight, draw) for weight in weights], weights, 300_000)
    monkeypatch.setattr(rows, "advance", lambda row, *item: cells.append(len(row)) or advance(row, *item))
    value(instance, factory=lambda model: pytest.fail("So little work needs no engine."))
    assert sum(cells) < 3000 * 300_000 / 10


def test_bounds_solve_a_capacity_too_fine_for_a_row_or_for_lists_of_every_item():
    draw = random.Random(0).randint
    values, weights = ([draw(1, 10**9) for _ in range(3000)] for _ in range(2))
    instance = Instance(values, weights, sum(weights) // 2)
    assert value(instance) > instance.value_of(solve(instance, None, {}, "greedy").items)


@pytest.mark.parametrize("shift", SHIFT.values)
@pytest.mark.parametrize("base", [2**24, 2**29, 2**31, 2**53, 2**60, 2**63, 10**30])
def test_large_values_stay_exact(base, shift):
    instance = Instance([base + 1, base + 2, base + 4, base + 3], [3, 3, 4, 4], 7)
    assert value(instance, "table", route(shift=shift)) == value(instance) == 2 * base + 6


@pytest.mark.parametrize("shift", SHIFT.values)
def test_an_engine_compares_every_bit_of_a_wide_row(shift):
    draw = random.Random(0).randint
    for most in (2**32, 2**33, 2**56):
        instance = Instance([draw(1, most) for _ in range(70)], [draw(1, 40) for _ in range(70)], 300)
        assert value(instance, "table", route(shift=shift)) == best_by_one_row(instance)


@pytest.mark.parametrize("max_weight", [10**6, 10**9, 10**25])
@pytest.mark.parametrize("max_expanded", [0, 256])
def test_a_capacity_too_fine_for_a_row_is_still_exact(monkeypatch, max_weight, max_expanded):
    monkeypatch.setattr(solvers, "_MAX_EXPANDED_ITEMS", max_expanded)
    for instance in tiny_instances(25, max_value=10**20, max_weight=max_weight):
        assert value(instance) == best_by_enumeration(instance), instance


def test_what_cannot_fit_is_refused_with_another_method(monkeypatch):
    monkeypatch.setattr(memory, "installed_bytes", lambda: 2**20)
    monkeypatch.setattr(solvers, "_LIMITS", search.Limits(2**24, 100))
    with pytest.raises(WorkloadError, match=r"full table needs.*--method hirschberg"):
        value(generate(200, 2000, 0), "table")
    sizes = [10**9 + 3**item for item in range(12)]
    with pytest.raises(WorkloadError, match="--method ilp"):
        value(Instance(sizes, sizes, 6 * 10**9))
    with pytest.raises(WorkloadError, match="too large to stay exact"):
        value(Instance([2**53 + 1, 2**53], [1, 1], 1), "ilp")


def test_ilp_is_exact_on_numbers_beyond_its_solvers_tolerance():
    draw, answered = random.Random(0).randint, 0
    for _ in range(30):
        values, weights = ([10**9 * draw(1, 3) + draw(1, 100) for _ in range(12)] for _ in range(2))
        instance = Instance(values, weights, sum(weights[:6]))
        with contextlib.suppress(WorkloadError):
            assert value(instance, "ilp") == value(instance), instance
            answered += 1
    assert answered >= 10


@pytest.mark.parametrize("most", [9, 10**20])
def test_any_choice_that_fits_is_perfected(most):
    for instance in tiny_instances(150, most, most):
        for known in ([], solve(instance, None, {}, "greedy").items):
            items, optimal = search.perfected(instance, known)
            assert (instance.value_of(items), optimal) == (best_by_enumeration(instance), True), instance
            assert instance.weight_of(items) <= instance.capacity


@pytest.mark.parametrize("method", ["hirschberg", "table"])
def test_a_few_items_on_a_wide_row_are_not_filled_up_to_a_batch(method):
    draw, widths = random.Random(0).randint, []
    instance = Instance([draw(1, 99) for _ in range(12)], [draw(1, 10**5) for _ in range(12)], 200_000)

    def factory(model):
        widths.append(model.graph.input[0].type.tensor_type.shape.dim[0].dim_value)
        return plain_factory(model)

    assert value(instance, method, factory=factory) == best_by_enumeration(instance)
    assert all(width < 150_000 for width in widths)


def test_greedy_goes_by_value_for_weight():
    assert solve(Instance([6, 10, 12, 1], [1, 2, 3, 0], 5), None, {}, "greedy") == ([0, 1, 3], False)


def test_hirschberg_needs_a_fraction_of_the_table():
    instance, peaks = beyond_the_bounds(1500, 15_000), {}
    for method in ("hirschberg", "table"):
        tracemalloc.start()
        value(instance, method)
        peaks[method] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks["hirschberg"] * 10 < peaks["table"]


def choose_saved(memory, runtime, max_memory, method="hirschberg", factory=None, route=None):
    """The runtime saved, the saved items ascending, and the recomputed ones descending."""
    budget = Budget(memory, runtime, max_memory)
    saved = solve_budget(budget, factory, route or {}, method).items
    return float(budget.value_of(saved)), saved, sorted(set(range(len(memory))).difference(saved), reverse=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([], [], 1.0), (0.0, [], [])),
        (([0.1, 0.2, 0.4, 0.5], [1.5, 2.25, 1, 1], 0.3), (3.75, [0, 1], [3, 2])),
        (([0.12346], [5], 0.12346), (5.0, [0], [])),
        (([0.33336, 0.33336, 0.33328, 0.5], [1, 1, 1, 1], 1.0), (3.0, [0, 1, 2], [3])),
        (([3 * 2**28] * 5, [2, 2, 2, 2, 1], 3 * 2**30), (8.0, [0, 1, 2, 3], [4])),
        (([0.0, 0.5], [2, 3], 0.0), (2.0, [0], [1])),
        (([3e9, 2e9, 2e9], [4, 3, 3], 4e9), (6.0, [1, 2], [0])),
        (([3e-7, 2e-7, 2e-7], [4, 3, 3], 4e-7), (6.0, [1, 2], [0])),
    ],
)
def test_the_checkpointing_form(arguments, expected, method):
    assert choose_saved(*arguments, method) == expected


@pytest.mark.parametrize("method", EXACT)
def test_a_budget_that_the_best_choice_fills_exactly(method):
    draw = random.Random(0).randint
    for _ in range(20):
        sizes = [draw(1, 2**24) for _ in range(8)]
        instance = Instance([size // 1000 + draw(0, 50) for size in sizes], sizes, sum(sizes[:3]))
        assert choose_saved(sizes, instance.values, instance.capacity, method)[0] == best_by_enumeration(instance)


def test_a_large_budget_with_all_its_digits_is_proved_or_says_that_it_is_not(monkeypatch):
    draw = random.Random(0).random
    budget = Budget([draw() / 500 for _ in range(1000)], [draw() for _ in range(1000)], 0.5)
    best = solve_budget(budget, None, {}, "hirschberg")
    monkeypatch.setattr(search, "_PROOF_LIMITS", search.Limits(1, 1))
    unproved = solve_budget(budget, None, {}, "hirschberg")
    assert (best.optimal, unproved.optimal) == (True, False)
    assert budget.value_of(best.items) > budget.value_of(unproved.items)
    assert max(budget.weight_of(best.items), budget.weight_of(unproved.items)) <= 0.5


def test_the_methods_agree_on_runtimes_with_all_their_digits():
    draw = random.Random(0)
    sizes, runtimes = [draw.randint(1, 900) / 10_000 for _ in range(30)], [draw.random() for _ in range(30)]
    first, *others = (choose_saved(sizes, runtimes, 0.5, method, plain_factory, QUICK) for method in EXACT)
    assert others == [first, first]


def test_checkpointing_never_exceeds_the_budget():
    # PyTorch's Hirschberg solver takes both of these.
    assert choose_saved([0.0001, 1.0], [8, 15], 1.0, factory=plain_factory) == (15, [1], [0])
    # Each of these rounds down to a tenth, and ten would be over.
    assert len(choose_saved([0.10004] * 12, [1] * 12, 1.0)[1]) == 9
    draw = random.Random(0)
    for _ in range(100):
        sizes = [draw.uniform(0, 0.3) for _ in range(8)]
        budget = sum(sizes[:4]) - 1e-9
        assert (
            sum(sizes[item] for item in choose_saved(sizes, [size + draw.random() / 1e6 for size in sizes], budget)[1])
            <= budget
        )


@pytest.mark.parametrize(
    "data",
    [
        b"2 5\n3 4\n7 2",
        b"2 5\r\n3 4\r\n7 2\r\n0 1\r\n",
        b"\n2\n5\n\n3 4\n7 2\n",
        b"\xef\xbb\xbf# caf\xe9\n2,5,\n3.0,4,\n,,\n7e0;2\n",
        "2\t5.9\r3\t4\r7\t2\r".encode("utf-16"),
    ],
)
def test_both_formats_are_read_as_people_save_them(tmp_path, data):
    (tmp_path / "kp").write_bytes(data)
    assert read(tmp_path / "kp") == Instance([3, 7], [4, 2], 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("2 5 1\n", "line 1 .*number of items and the capacity"),
        ("2\n", "line 1 .*number of items and the capacity"),
        ("1.5 5\n1 1", "line 1 .*whole number"),
        ("2 5\n3 4\n", "line 1 .*2 items are announced, but 1 follow"),
        ("1 5\n3 4\n\n7 2", "line 4 .*after the 1 items"),
        ("2 5\n3 4\n7", "line 3 .*two numbers"),
        ("2 5\n3,5 4\n7 2", "line 2 .*point for decimals"),
        ("2 5\n3 -4\n7 2", "line 2 .*weight must not be negative"),
        ("2 5\nnan 4\n7 2", "line 2 .*value must be a number"),
        ("2 1e999999999\n3 4\n7 2", "line 1 .*capacity must be a number"),
        ("10000001 5\n3 4", "line 1 .*over the limit of 10,000,000"),
        ("PK\0\0", "not a text file"),
    ],
)
def test_a_malformed_instance_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "kp").write_text(text)
    with pytest.raises(WorkloadError, match=message):
        read(tmp_path / "kp")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory": [0.1, -1]}, r"memory\[1\] is -1"),
        ({"runtime": [float("nan"), 1]}, r"runtime\[0\] is nan"),
        ({"runtime": [1]}, "memory has 2 entries and runtime 1"),
        ({"runtime": 1}, "runtime must be a list"),
        ({"max_memory": "1"}, "max_memory is '1'"),
    ],
)
def test_a_malformed_budget_is_refused_with_its_array(tmp_path, changes, message):
    path = tmp_path / "budget.json"
    path.write_text(json.dumps({"memory": [0.1, 0.2], "runtime": [1, 2], "max_memory": 1, **changes}))
    with pytest.raises(WorkloadError, match=message):
        read_budget(path)


@pytest.mark.parametrize("text", ["1 5\n3 6", "2 99999999\n3 99999998\n2 3"])
def test_an_instance_that_needs_no_engine_cannot_be_tuned(tmp_path, text):
    (tmp_path / "kp").write_text(text)
    with pytest.raises(WorkloadError, match="to tune"):
        catalog.get("knapsack").problem(None, tmp_path / "kp", 0)
