"""How often the gate is wrong on the simulated machine. The seeds are fixed, so the counts are too."""

from tests.tuner.check.simulated import Machine, simulate


def test_unchanged_checks_hardly_ever_raise_an_alarm():
    verdicts, _ = simulate(500)
    assert verdicts["regression"] <= 5
    assert verdicts["inconclusive"] <= 50


def test_a_route_that_takes_12_percent_longer_is_caught():
    verdicts, _ = simulate(200, route_time=1.12)
    assert verdicts["regression"] >= 190


def test_a_winner_that_owes_part_of_its_figure_to_a_lucky_build_is_not_held_to_it():
    verdicts, _ = simulate(200, contenders=50)
    assert verdicts["regression"] <= 2
    assert verdicts["inconclusive"] <= 20


def test_a_machine_too_noisy_to_tell_says_so():
    verdicts, _ = simulate(30, noise=0.5)
    assert verdicts["inconclusive"] >= 20
    assert verdicts["regression"] == 0


def test_a_machine_that_is_three_times_slower_passes():
    machine = Machine(0)
    recorded, _ = machine.record()
    machine.default_ms *= 3
    machine.route_ms *= 3
    assert machine.check(recorded).verdict == "pass"
