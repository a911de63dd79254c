import pytest
from msgspec.structs import replace

from tests.standins.rig import on
from tests.tuner.sweep.test_sweep import save_samples
from tuner.measure.service import Measurer
from tuner.measure.timing.confirm import BLOCKS
from tuner.sweep import trials
from tuner.sweep.blocks import Blocks


@pytest.mark.parametrize("fits", [1, 2, 4])
def test_finalists_share_a_process_after_their_first_block_and_keep_their_own_times(rig, cli, monkeypatch, fits):
    sharing, block = [], Measurer.block

    def recording(*words, others=(), **options):
        sharing.append(len(others))
        return block(*words, others=others, **options)

    monkeypatch.setattr(Measurer, "block", recording)
    rig.script(on("-a", time=0.9), on("-b", time=0.85), on("-c", time=0.95), fits=fits)
    assert cli(*rig.sweep("--tuneBuildRoutes=-a=* -b=* -c=*")).code == 0
    assert sharing == [0, 0, 0] + [2] * (BLOCKS - 1)
    speedups = [finalist["speedup"] for finalist in rig.rows("result")[-1]["finalists"]]
    assert speedups == pytest.approx([1 / 0.85, 1 / 0.9, 1 / 0.95])


@pytest.mark.parametrize(("time", "iterations", "wanted"), [(0.5, 20, 10), (0.9, 20, 20), (0.5, 21, 21)])
def test_only_a_clear_gain_is_confirmed_with_fewer_pairs(rig, cli, monkeypatch, time, iterations, wanted):
    taken, block = set(), Measurer.block

    def recording(self, engine, against, pairs, *words, **options):
        taken.add(pairs)
        return block(self, engine, against, pairs, *words, **options)

    monkeypatch.setattr(Measurer, "block", recording)
    rig.script(on("-a", time=time))
    samples = save_samples(rig.folder / "samples", [1, 2, 3])
    ran = cli(*rig.sweep("--tuneBuildRoutes=-a=*", samples, f"--iterations={iterations}", "--json"))
    assert (ran.json["verdict"], taken) == ("faster", {wanted})


@pytest.mark.parametrize(("is_real", "winner"), [(True, "-a"), (False, "-b")])
def test_a_route_far_behind_is_timed_only_if_the_leader_gains_nothing(rig, cli, monkeypatch, is_real, winner):
    paired = Blocks.paired

    def level_with_the_default(self, entry, *words):
        pairs = paired(self, entry, *words)
        return [(ms, ms) for ms, _ in pairs] if "-a" in entry.route.changes else pairs

    if not is_real:
        monkeypatch.setattr(Blocks, "paired", level_with_the_default)
    rig.script(on("-a", time=0.5), on("-b", time=0.8))
    ran = cli(*rig.sweep("--tuneBuildRoutes=-a=* -b=*"), "--json")
    assert (ran.json["verdict"], list(ran.json["changes"])) == ("faster", [winner])
    assert len(rig.rows("result")[-1]["finalists"]) == 1


def test_a_route_that_met_a_bad_moment_in_the_search_wins_the_heat(rig, cli, monkeypatch):
    row_of = trials.trial_row

    def slowed(history, route, *words):
        row = row_of(history, route, *words)
        return replace(row, ratio=0.6) if "-b" in route.changes else row

    monkeypatch.setattr(trials, "trial_row", slowed)
    rig.script(on("-a", time=0.55), on("-b", time=0.5))
    ran = cli(*rig.sweep("--tuneBuildRoutes=-a=* -b=*"), "--json")
    assert (list(ran.json["changes"]), ran.json["speedup"]) == (["-b"], pytest.approx(2))
    assert len(rig.rows("result")[-1]["finalists"]) == 1
