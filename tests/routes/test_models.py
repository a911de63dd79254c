"""Each model's numbers, against an answer that is known."""

import itertools

import numpy as np
import pytest

from routes.results import Result
from routes.surrogate.candidates import within_epsilon
from routes.surrogate.costs import cost_effects
from routes.surrogate.encoding import Encoding
from routes.surrogate.failures import FailureModel
from routes.surrogate.losses import Costs, LossModel
from routes.surrogate.models import Models
from routes.surrogate.parts import shares_by_group, with_parts
from routes.surrogate.priors import hinted_priors
from routes.surrogate.sparse import MEANS, SPREADS, Noise, Prior, SparseFit
from routes.surrogate.times import TimeModel
from tests.routes.sweeps import switches


def experiment(knobs, builds):
    """An encoding, the baseline and random routes, and a source of noise."""
    space, rng = switches(knobs), np.random.default_rng(0)
    rows = rng.integers(2, size=(builds, knobs))
    rows[0] = 0
    return Encoding(space.baseline, space.choices), rows, rng


def time_model(encoding, rows, log_times):
    return TimeModel(encoding, rows, log_times, np.zeros(len(rows)), Prior.unknown(len(encoding.features)))


def test_with_a_gaussian_prior_the_fit_is_bayesian_linear_regression():
    encoding, rows, rng = experiment(5, 8)
    target, prior = rng.normal(0, 0.1, 8), Prior(np.full(5, 0.02), np.full(5, 0.01), np.ones(5), np.full((5, 1), 0.05))
    model = TimeModel(encoding, rows, target, np.full(8, 0.1), prior)
    covariance = np.diag([1.0] + [0.01] * 5)
    covariance[1:, 1:] += 0.05**2
    design = np.c_[np.ones(8), rows]
    posterior = np.linalg.inv(np.linalg.inv(covariance) + design.T @ design / 0.1**2)
    mean = 0.02 + (posterior @ design.T @ (target - rows @ prior.mean) / 0.1**2)[1:]
    assert model.effects == pytest.approx(mean, abs=0.003)
    assert model.components()[2][:, 0] == pytest.approx(np.sqrt(np.diag(posterior))[1:], rel=0.05)
    assert model.deviations(4000, rng).std(axis=0) == pytest.approx(np.sqrt(np.diag(posterior))[1:], rel=0.1)


def test_expectation_propagation_agrees_with_summing_over_every_mixture_component(monkeypatch):
    for learning in ("_update_weights", "_update_dense"):
        monkeypatch.setattr(SparseFit, learning, lambda *_: None)
    encoding, rows, rng = experiment(3, 7)
    target = rows @ [0.2, -0.04, 0] + rng.normal(0, 0.02, 7)
    fit = SparseFit(rows.astype(float), target, np.full(7, 0.02**2), encoding.family, Prior.unknown(3))
    fit.refine([], 30)
    weights, means = [], []
    for picked in map(list, itertools.product(range(len(MEANS)), repeat=3)):
        covariance = 1 + 0.02**2 * np.eye(7) + rows * (SPREADS[picked] ** 2 + fit.gaussian.variance) @ rows.T
        pull = np.linalg.solve(covariance, residual := target - rows @ MEANS[picked])
        weights.append(fit._start[picked].prod() * np.exp(-residual @ pull / 2) / np.sqrt(np.linalg.det(covariance)))
        means.append(MEANS[picked] + SPREADS[picked] ** 2 * (pull @ rows))
    assert fit.mean == pytest.approx(np.average(means, axis=0, weights=weights), abs=0.002)


@pytest.mark.parametrize("noise", [0.005, 0.03])
def test_the_noise_is_learnt(noise):
    encoding, rows, rng = experiment(20, 120)
    fit = SparseFit(
        rows * 1.0, 0.2 * rows[:, 0] + rng.normal(0, noise, 120), np.zeros(120), encoding.family, Prior.unknown(20)
    )
    fit.refine([jitter := Noise(0.012, 0.012, np.eye(120))], 20)
    assert np.sqrt(jitter.variance) == pytest.approx(noise, rel=0.25)


def test_how_many_values_matter_is_learnt():
    encoding, rows, rng = experiment(100, 130)
    counts = []
    for active in (3, 60):
        effects = np.r_[rng.choice([-0.02, 0.02], active), np.zeros(100 - active)]
        model = time_model(encoding, rows, rows @ effects + rng.normal(0, 0.002, 130))
        assert model.effects == pytest.approx(effects, abs=0.006)
        counts.append(np.count_nonzero(abs(model.effects) > 0.01))
    assert counts == [3, 60]


def test_a_few_effects_are_recovered_from_fewer_builds_than_values():
    encoding, rows, rng = experiment(200, 50)
    effects = np.r_[-0.1, -0.05, 0.3, 0.08, np.zeros(196)]
    model = time_model(encoding, rows, rows @ effects + rng.normal(0, 0.005, 50))
    assert model.effects == pytest.approx(effects, abs=0.012)


def test_interaction_is_learnt_only_where_there_is_some():
    encoding, rows, _ = experiment(6, 40)
    additive = rows @ [0.1, -0.1, 0.05, 0, 0, 0]
    assert time_model(encoding, rows, additive).interaction < 0.01
    assert time_model(encoding, rows, additive + 0.3 * rows[:, 0] * rows[:, 1]).interaction > 0.04


def test_parts_give_each_value_its_effect_on_the_whole():
    encoding, rows, _ = experiment(30, 20)
    times = np.array([0.5, 0.3, 0.2]) * np.array([0.8, 1.5, 0.7]) ** rows[:, :3]
    parts = [dict(zip("abc", 1000 * row, strict=True)) for row in times]
    prior = with_parts(Prior.unknown(30), encoding, rows * 1.0, np.log(times.sum(axis=1)), parts)
    alone = np.exp(prior.predict(np.eye(30)) - prior.predict(np.zeros((1, 30))))
    assert alone == pytest.approx([0.9, 1.15, 0.94, *[1] * 27], abs=0.01)


def test_a_part_under_another_name_is_unknown_rather_than_free():
    shares, groups = shares_by_group([{"a": 1, "b": 3}] * 3 + [{"a": 1, "b fused": 1}])
    assert groups == {"a": 0, "b": 1}
    np.testing.assert_equal(shares, [[0.25, 0.75]] * 3 + [[0.5, np.nan]])


def test_where_every_build_renames_some_part_the_steady_ones_still_count():
    parts = [{"steady": 4} | {f"{node}{'_fused' * (node == build)}": 1 for node in range(4)} for build in range(4)]
    shares, groups = shares_by_group(parts)
    assert (shares.tolist(), groups) == ([[0.5, 0.5]] * 4, {"steady": 0})


def test_hundreds_of_parts_are_merged_with_those_that_move_alike():
    factors = np.random.default_rng(0).uniform(0.5, 2, (60, 10))
    shares, groups = shares_by_group([{f"{node:03}": row[node % 10] for node in range(300)} for row in factors])
    assert shares.sum(axis=1) == pytest.approx(1)
    assert len({(int(name) % 10, group) for name, group in groups.items()}) == len(set(groups.values())) == 10


@pytest.mark.parametrize("power", [1, 2])
def test_each_value_s_loss_is_recovered_whether_losses_add_plainly_or_as_squares(power):
    encoding, rows, _ = experiment(6, 30)
    alone = np.array([0.1, 0.2, 0.3, 0.5, 0.7, 0.9])
    prior = Costs.expected(np.ones(6, bool), np.full(6, np.nan))
    model = LossModel(encoding, rows, (rows @ alone**power) ** (1 / power), prior)
    assert np.exp(model.costs()) == pytest.approx(alone, abs=0.05)


def test_a_failure_is_laid_on_the_value_common_to_all_failures():
    encoding, rows, _ = experiment(30, 16)
    blame = FailureModel(encoding, rows, rows[:, 7] == 1, np.zeros(30), np.zeros(30, bool)).blame
    assert blame[7] > 0.95
    assert np.delete(blame, 7).max() < 0.1


def test_build_times_correct_a_hint_and_show_what_no_hint_said():
    encoding, rows, _ = experiment(40, 25)
    effects = cost_effects(encoding, rows, 60.0 * 5 ** rows[:, 0] * 2 ** rows[:, 1], np.log([3] + [1] * 39))
    assert np.exp(effects) == pytest.approx([5, 2, *[1] * 38], rel=0.1)


def models_of(encoding, seen):
    return Models(encoding, seen, hinted_priors(encoding, {}), encoding.rows([]))


def test_the_knapsack_is_the_best_of_all_routes_within_epsilon():
    names = [f"-precision:{index}" for index in range(5)]
    encoding = Encoding(dict.fromkeys(names, "keep"), dict.fromkeys(names, ("w8", "int8")))
    models = models_of(encoding, [({}, Result(1.0, 0.0)), ({names[0]: "int8"}, Result(0.9, 0.4))])
    effects = np.random.default_rng(0).uniform(-0.1, 0.02, (3, 10))
    design = encoding.design(np.array(list(itertools.product(range(3), repeat=5))))
    best = (design[design @ models.loss.shares() <= 0.9] @ effects.T).min(axis=0)
    found = encoding.design(within_epsilon(models, effects, np.full(3, 0.9)))
    assert (found * effects).sum(axis=1) == pytest.approx(best)


def test_an_equal_engine_proves_its_extra_changes_inert_but_not_two_values_that_do_the_same():
    space = switches(4)
    default, first = space.baseline, space.baseline.derive("-k1=on")
    seen = [({}, Result(1, 0)), ({"-k0": "on"}, Result(0.97, 0, same_as=default)), (first.changes, Result(0.8, 0))]
    models = models_of(Encoding(default, space.choices), [*seen, ({"-k2": "on"}, Result(0.8, 0, same_as=first))])
    assert np.exp(models.time.effects[:3]) == pytest.approx([1, 0.81, 0.81], abs=0.02)
    assert abs(models.time.effects[0]) < 0.001
