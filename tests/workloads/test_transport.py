import threading
from dataclasses import replace

import numpy as np
import pytest
import qdldl
from scipy import sparse
from scipy.optimize import linprog

from tests.workloads.engines import plain_factory, route
from tests.workloads.transport_problems import uniform_costs
from workloads.errors import WorkloadError
from workloads.transport import solvers
from workloads.transport.dual import Dual
from workloads.transport.formulations import ALPHA, PASSES
from workloads.transport.instance import Instance, line_densities, read
from workloads.transport.solvers import Options, solve

KNOWN_COST = 0.121677642
KERNEL = route(passes="kernel")
PROBLEMS = {"I": uniform_costs(220, 220), "II": line_densities(200, 150)}


def solved(instance, how=KERNEL, **options):
    solution = solve(instance, plain_factory, how, Options(**options))
    gradient = np.concatenate([solution.plan.sum(1) - instance.a, solution.plan.sum(0) - instance.b])
    assert np.linalg.norm(gradient) == pytest.approx(solution.gradient_norm, rel=1e-3, abs=1e-15)
    assert solution.converged == (solution.gradient_norm <= Options(**options).tolerance)
    return solution


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keywords: calls.append(1) or original(*args, **keywords))
    return calls


@pytest.mark.parametrize(("passes", "alpha"), [*((each, "exponent") for each in PASSES.values), ("tiled", "factor")])
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_float32_engine_reaches_the_tolerance(name, passes, alpha):
    solution = solved(PROBLEMS[name], route(passes=passes, alpha=alpha))
    assert solution.gradient_norm <= 1e-8
    assert solution.iterations < 1000
    if name == "II":
        assert solution.cost == pytest.approx(KNOWN_COST, abs=3e-8)


def test_a_tighter_tolerance_gives_every_known_digit_with_the_engine_doing_the_work(monkeypatch):
    in_all, in_float64 = (counting(monkeypatch, Dual, name) for name in ("_sums", "exactly_at"))
    solution = solved(PROBLEMS["II"], tolerance=1e-12, max_iterations=500)
    assert (solution.converged, round(solution.cost, 9)) == (True, KNOWN_COST)
    assert 5 * len(in_float64) < len(in_all)


@pytest.mark.parametrize("alpha", ALPHA.values)
def test_sinkhorn_agrees_in_more_iterations(alpha):
    sinkhorn = solved(PROBLEMS["II"], route(alpha=alpha), method="sinkhorn")
    assert sinkhorn.converged
    assert sinkhorn.cost == pytest.approx(KNOWN_COST, abs=3e-8)
    assert sinkhorn.iterations > 2 * solved(PROBLEMS["II"]).iterations


@pytest.mark.parametrize("candidates", [True, False])
@pytest.mark.parametrize("reuse", [1, 10])
def test_each_addition_can_be_turned_off(monkeypatch, reuse, candidates):
    analyses, sweeps = counting(monkeypatch, qdldl, "Solver"), counting(monkeypatch, solvers, "_candidate")
    monkeypatch.setattr(solvers, "_MAX_FIRST_RATIO", 1000)  # One eta, as each begins with an analysis.
    early = solved(PROBLEMS["II"], reuse=reuse, candidates=candidates, max_iterations=20)
    assert (early.iterations, early.converged) == (20, False)
    assert (len(analyses), bool(sweeps)) == (20 // reuse, candidates)
    assert solved(PROBLEMS["II"], reuse=reuse, candidates=candidates).converged


def clouds(eta, rows=120, columns=90):
    random = np.random.default_rng(0)
    cost = np.square(random.normal(size=(rows, 1, 3)) - random.normal(0.5, size=(columns, 3))).sum(2)
    return Instance(cost / cost.max(), *(random.dirichlet(np.full(size, 0.5)) for size in (rows, columns)), eta)


@pytest.mark.parametrize("passes", ["kernel", "fused"])
@pytest.mark.parametrize("instance", [uniform_costs(90, 90, eta=1e-6), line_densities(120, 90, 1e-6), clouds(1e-6)])
def test_a_range_of_a_million_etas_converges_to_the_unregularised_cost(instance, passes):
    solution = solved(instance, route(passes=passes), max_iterations=1000)
    rows, columns = instance.cost.shape
    sums = sparse.vstack([sparse.kron(sparse.eye(rows), np.ones(columns)), sparse.hstack([sparse.eye(columns)] * rows)])
    exact = linprog(instance.cost.ravel(), A_eq=sums.tocsr()[1:], b_eq=np.concatenate([instance.a, instance.b])[1:])
    assert solution.converged
    assert solution.cost == pytest.approx(exact.fun, abs=2e-6)


def test_marginals_that_span_many_orders_converge_at_a_range_of_a_million_etas():
    for seed in range(12):
        random = np.random.default_rng(seed)
        a, b = (np.maximum(random.dirichlet(np.full(size, 0.1)), 1e-200) for size in (40, 60))
        assert solved(Instance(random.random((40, 60)), a, b, 1e-6), max_iterations=500).converged, seed


def test_nearly_equal_histograms_converge_though_the_duals_have_far_to_go():
    a = 1 + 0.01 * np.random.default_rng(0).random(20)
    solution = solved(Instance(1 - np.eye(20), a / a.sum(), np.full(20, 0.05), 1e-4), max_iterations=250)
    assert solution.converged
    assert solution.cost == pytest.approx(np.abs(a / a.sum() - 0.05).sum() / 2, abs=1e-7)


def test_the_kernel_is_renewed_far_less_often_than_it_is_used(monkeypatch):
    products, renewals = (counting(monkeypatch, Dual, name) for name in ("_sums", "fold"))
    assert solved(PROBLEMS["II"]).converged
    assert 15 * len(renewals) < len(products)


@pytest.mark.parametrize("method", ["splr", "sinkhorn"])
def test_a_mass_too_small_for_float32_gets_its_own_share_of_the_plan(method):
    given = uniform_costs(20, 30, eta=0.01)
    a = np.concatenate([[1e-60], np.full(19, 1 / 19)])
    solution = solved(Instance(given.cost, a, given.b, given.eta), method=method)
    assert solution.converged
    assert 0.5e-60 < solution.plan[0].sum() < 2e-60


def test_a_large_amount_that_all_costs_share_changes_only_the_total():
    given = Instance(
        np.random.default_rng(0).integers(1000, size=(30, 20)) / 1024, np.full(30, 1 / 30), np.full(20, 0.05), 0.001
    )
    plain, shifted = (solved(replace(given, cost=given.cost + shared), tolerance=1e-10) for shared in (0, 2**26))
    assert shifted.converged
    np.testing.assert_allclose(shifted.plan, plain.plan, atol=1e-8)


def test_forbidden_pairs_with_a_huge_cost_get_no_mass():
    given = line_densities(60, 50, 0.01)
    forbidden = np.random.default_rng(0).random(given.cost.shape) < 0.3
    solution = solved(Instance(np.where(forbidden, 1e9, given.cost), given.a, given.b, given.eta))
    assert solution.converged
    assert solution.plan[forbidden].max() < 1e-100


@pytest.mark.parametrize("iterations", [1, 5, 30])
def test_a_solve_that_is_cut_short_gives_a_finite_plan_at_the_eta_asked_for(iterations):
    solution = solved(line_densities(120, 90, 1e-6), max_iterations=iterations)
    assert (solution.iterations, solution.converged) == (iterations, False)
    assert solution.plan.sum() == pytest.approx(1, rel=1e-3)


def test_candidates_are_computed_while_the_analysis_runs(monkeypatch):
    both_running = threading.Barrier(2, timeout=20)
    for owner, name in ((qdldl, "Solver"), (solvers, "_candidate")):
        work = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, work=work, **keys: (both_running.wait(), work(*args, **keys))[1])
    assert solved(PROBLEMS["II"], max_iterations=5).iterations == 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("how", [KERNEL, *(route(alpha=alpha) for alpha in ALPHA.values)], ids=str)
@pytest.mark.parametrize("eta", [1, 1e-2, 1e-4])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (4, 1), (3, 3), (40, 30)])
def test_awkward_shapes_and_marginals(shape, eta, how):
    random = np.random.default_rng(0)
    a, b = (random.dirichlet(np.full(size, 0.3)) for size in shape)
    assert solved(Instance(random.uniform(-0.5, 0.5, shape), a, b, eta), how).converged


def test_an_engine_that_gives_nonsense_cannot_claim_convergence():
    instance = uniform_costs(8, 8)
    liar = lambda model: lambda inputs: {"row_sums": instance.a, "column_sums": instance.b}  # noqa: E731
    for method in ("splr", "sinkhorn"):
        assert not solve(instance, liar, {}, Options(method, max_iterations=20)).converged


def saved(tmp_path, **changes):
    arrays = {"M": [[0, 1], [1, 0], [2, 2]], "a": [0.5, 0.5, 0], "b": [0.25, 0.75], "eta": 0.01, **changes}
    np.savez(tmp_path / "t.npz", **{name: array for name, array in arrays.items() if array is not None})
    return tmp_path / "t.npz"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("nothing", [0, 5e-324])
def test_empty_rows_and_any_total_mass(tmp_path, nothing):
    file = read(saved(tmp_path, a=[2, 2, nothing], b=[1, 3]), None)
    solution = solved(file.instance)
    assert solution.cost == pytest.approx(1, abs=1e-6)
    np.testing.assert_allclose(file.full_plan(solution.plan), [[1, 1], [0, 2], [0, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"M": None}, "'M': it is missing"),
        ({"M": [1, 2]}, r"'M': its shape is \[2\]"),
        ({"M": [[0, 1], [np.inf, 0], [2, 2]]}, r"'M': entry \[1, 0\] is inf"),
        ({"a": [0.5, 0.5]}, "'a': it has 2 entries, but 'M' has 3 rows"),
        ({"a": [1.5, -0.5, 0]}, r"'a': entry \[1\] is -0.5"),
        ({"a": [1e308, 1e308, 0], "b": [1e308, 1e308]}, "'a'.*Scale the masses down"),
        ({"b": [0, 0]}, "'b': it holds no mass"),
        ({"b": [0.5, 0.6]}, "'b': it sums to 1.1"),
        ({"eta": 0}, "'eta': it is 0"),
        ({"eta": 1e-300}, "too small"),
        ({"M": np.zeros((3, 2)), "eta": 1e-310}, "Scale both"),
        ({"M": [[-1e308, 1e308]] * 3, "eta": 1e306}, "Scale both"),
        ({"eta": None}, "--eta"),
    ],
)
def test_a_malformed_instance_is_refused_with_its_array(tmp_path, changes, message):
    with pytest.raises(WorkloadError, match=message):
        read(saved(tmp_path, **changes), None)


def test_a_file_that_is_no_archive_is_refused(tmp_path):
    path = saved(tmp_path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(WorkloadError, match="cut short"):
        read(path, None)
    with pytest.raises(WorkloadError, match="No such file"):
        read(tmp_path / "absent.npz", None)
