"""The order of whole-model recipes, on made-up models whose losses and savings add up."""

from dataclasses import replace

import pytest

from tuner.sweep.rules.fallback import LAST_RESORT_SHARE, SAFE_SHARE
from tuner.sweep.rules.recipe_menu import Menu, Tried, best_passing
from tuner.sweep.rules.recipes import next_likely, next_unlikely
from tuner.sweep.rules.reduced_recipes import formats_in_doubt, next_reduced, reduced_to

REGIONS = ["a", "b", "c", "head"]
FUSED = {"-fuse": "on"}


def by_region(**totals):
    """Each format's total, shared evenly."""
    return {region: {value: total / len(REGIONS) for value, total in totals.items()} for region in REGIONS}


def play(menu, losses, builds=60, fusing=1.0):
    """All the recipes, as a sweep would build them. `fusing` is what the lossless setting does to the time."""
    tried = []
    while (
        recipe := next_likely(menu, tried, builds)
        or next_reduced(menu, tried, losses)
        or next_unlikely(menu, tried, builds)
    ):
        is_fused = "-fuse" in recipe.changes
        if is_fused and fusing is None:
            tried.append(Tried(recipe, failed=True))
            continue
        share = sum(losses.get(region, {}).get(value, 0) for region, value in recipe.changes.items())
        ratio = (1 - menu.saving(recipe.changes)) * (fusing if is_fused else 1)
        tried.append(Tried(recipe, share <= 1, ratio, share))
    return tried


def names(tried):
    return [each.recipe.name for each in tried]


def test_a_careful_variant_is_built_only_where_its_format_misses_and_a_slow_format_is_left_out():
    menu = Menu(by_region(int8=0.5, int8_token=0.4, w8=-0.3))
    assert names(play(menu, {})) == ["all int8"]
    assert names(play(menu, by_region(int8=2)))[:2] == ["all int8", "all int8_token"]


@pytest.mark.parametrize("whole_loss", [0.95, 1.3, 2.5])
def test_under_a_bound_a_clearly_safe_recipe_comes_straight_after_the_first(whole_loss):
    losses = by_region(int8=whole_loss / 4)
    losses["b"]["int8"] += whole_loss * 3 / 4
    menu = Menu(by_region(int8=0.5), is_bounded=True)
    first, second, *_ = play(menu, losses)
    assert formats_in_doubt(menu, [first]) == ["int8"]
    assert second.share <= SAFE_SHARE and second.ratio < 0.8


def test_a_recipe_that_is_clearly_safe_needs_no_other_to_fall_back_on():
    assert names(play(Menu(by_region(int8=0.5), is_bounded=True), by_region(int8=0.5))) == ["all int8"]


def test_fewer_bits_are_bolder_even_where_they_promise_less():
    menu = Menu(by_region(int8=0.5, w4=0.4, w8=0.1), bits={"int8": 8, "w4": 4, "w8": 8})
    assert names(play(menu, {}, builds=3)) == ["all int8"]
    assert names(play(menu, by_region(int8=50, w4=90), builds=3))[:2] == ["all int8", "all w8"]


def test_where_no_likely_format_gains_anything_the_others_are_tried():
    menu = Menu(by_region(int8=0.5, w8=-0.1))
    assert names(play(menu, by_region(int8=40))) == ["all int8", "all w8"]


def test_plain_fp16_is_first_and_bf16_follows_only_where_it_fails():
    menu = Menu(by_region(bf16=0.48, int8=0.7, fp16=0.5, w8=0.1), bits={"bf16": 16, "fp16": 16, "int8": 8, "w8": 8})
    assert names(play(menu, {})) == ["all fp16", "all int8"]
    assert names(play(menu, by_region(fp16=100)))[:2] == ["all fp16", "all bf16"]


def test_the_worst_region_gets_the_format_of_the_best_recipe_that_passes():
    menu = Menu(by_region(fp16=0.5, int8=0.7))
    losses = by_region(fp16=0.01, int8=0.4)
    losses["b"]["int8"] = 3
    tried = play(menu, losses)
    best = best_passing(tried).recipe
    assert best.name == "all int8, but for 1 region"
    assert best.changes == {"a": "int8", "b": "fp16", "c": "int8", "head": "int8"}
    assert formats_in_doubt(menu, tried[:2]) == ["int8"]
    assert formats_in_doubt(menu, tried[:1]) == []


def test_a_reduced_recipe_that_still_misses_is_reduced_again_even_with_no_hints():
    menu = Menu(by_region(int8=0.5))
    tried = [Tried(next_likely(menu, [], 60), ratio=0.5, share=1.05)]
    tried.append(Tried(next_reduced(menu, tried, {}), ratio=0.6, share=1.1))
    assert len(tried[1].recipe.changes) == 3
    assert next_reduced(menu, tried, {}).name == "all int8, but for 2 regions"


def test_a_format_that_one_region_has_is_laid_over_the_others():
    savings, losses = by_region(w8=0.5), by_region(w8=0.2)
    savings["head"]["rescored"] = 0.2
    losses["head"] |= {"w8": 5, "rescored": 0.1}
    best = best_passing(play(Menu(savings), losses)).recipe
    assert best.changes == {"a": "w8", "b": "w8", "c": "w8", "head": "rescored"}


@pytest.mark.parametrize("head_loss", [0.1, 5])
def test_one_build_shows_whether_a_head_of_fewer_bits_can_stay(head_loss):
    savings, losses = by_region(w8=0.5, int8=0.6), by_region(w8=0.2, int8=0.4)
    savings["head"]["rescored"] = 0.16
    losses["head"]["rescored"] = head_loss
    menu = Menu(savings, bits={"w8": 8, "int8": 8, "rescored": 4})
    tried = play(menu, losses, builds=6)
    overlay = ", with rescored where it applies"
    later = [f"all int8{overlay}"] if head_loss < 1 else ["all w8", "all int8"]
    assert names(tried) == [f"all w8{overlay}", *later]
    assert formats_in_doubt(menu, tried[:2]) == [], "one region differs, so hints could show nothing"


def test_a_head_of_fewer_bits_is_not_laid_over_a_format_that_is_as_fast():
    savings, losses = by_region(w8=0.4, int8=0.6, int8_fast=0.64), by_region(int8=0.5, int8_fast=40)
    savings["head"]["rescored"] = 0.14
    menu = Menu(savings, bits={"w8": 8, "int8": 8, "int8_fast": 8, "rescored": 4})
    tried = names(play(menu, losses, builds=4))
    assert tried[:3] == ["all w8, with rescored where it applies", "all int8", "all int8_fast"]


def test_the_boldest_of_each_kind_of_kernel_is_built_though_it_promises_a_little_less():
    menu = Menu(by_region(w8=0.57, w8_fast=0.6, int8=0.7, int8_fast=0.71, w4=0.74, w4_fast=0.77))
    tried = play(menu, by_region(w4=50, w4_fast=50), builds=8)
    assert names(tried)[:2] == ["all w8", "all int8_fast"]
    assert "all w8_fast" in names(tried) and "all int8" not in names(tried)


def test_where_a_careful_overlay_misses_its_regions_are_left_alone_and_only_they_need_hints():
    savings, losses = by_region(int8=0.5), by_region(int8=0.4)
    for region in ("c", "head"):
        savings[region]["token"] = 0.1
        losses[region] |= {"int8": 5, "token": 2}
    tried = play(Menu(savings), losses, builds=6)
    assert names(tried) == ["all int8, with token where it applies", "all int8, but not where token applies"]
    assert best_passing(tried).recipe.changes == {"a": "int8", "b": "int8"}
    assert formats_in_doubt(Menu(savings), tried) == ["token"]


def test_a_format_with_fewer_bits_and_less_promise_than_one_that_missed_is_not_built():
    menu = Menu(by_region(int8=0.5, w4=0.1), bits={"int8": 8, "w4": 4})
    assert names(play(menu, by_region(int8=1.5, w4=90))) == ["all int8", "all int8, but for 2 regions"]


def test_with_few_builds_the_boldest_format_that_passes_is_found_by_halving():
    menu = Menu(by_region(**{f"f{step}": 0.4 + step / 20 for step in range(8)}))
    tried = play(menu, by_region(**{f"f{step}": 100 for step in range(3, 8)}), builds=8)
    assert best_passing(tried).recipe.name == "all f2"
    assert len(tried) <= 4


def test_for_size_the_smallest_format_is_first_and_ends_the_matter_if_it_passes():
    menu = Menu(by_region(int8=0.75, w4=0.85), of_size=True)
    assert names(play(menu, {})) == ["all w4"]
    assert names(play(menu, by_region(w4=50)))[:2] == ["all w4", "all int8"]


@pytest.mark.parametrize("builds", [3, 60])
@pytest.mark.parametrize(("fusing", "is_kept"), [(0.7, True), (1.1, False)])
def test_a_lossless_setting_in_doubt_is_tried_on_the_best_recipe(builds, fusing, is_kept):
    tried = play(Menu(by_region(int8=0.5), FUSED, lossless_in_doubt=True), {}, builds, fusing)
    assert names(tried) == ["all int8", "all int8, with -fuse=on"]
    assert best_passing(tried).recipe.changes == dict.fromkeys(REGIONS, "int8") | (FUSED if is_kept else {})


def test_a_lossless_setting_in_doubt_is_tried_alone_where_no_format_passes():
    tried = play(Menu(by_region(int8=0.5), FUSED, lossless_in_doubt=True), by_region(int8=100), fusing=0.7)
    assert best_passing(tried).recipe.changes == FUSED


@pytest.mark.parametrize(
    ("builds", "fusing", "is_kept"),
    [(60, 0.7, True), (60, 1.2, False), (60, None, False), (3, 0.7, True), (3, None, False)],
)
def test_a_lossless_setting_stays_in_the_best_recipe_unless_it_does_harm(builds, fusing, is_kept):
    tried = play(Menu(by_region(int8=0.5), FUSED), {}, builds, fusing)
    assert best_passing(tried).recipe.changes == dict.fromkeys(REGIONS, "int8") | (FUSED if is_kept else {})
    assert ("a" in tried[0].recipe.changes) == (builds == 3)


def test_a_lossless_setting_alone_does_not_push_in_when_more_builds_turn_out_to_fit():
    menu = Menu(by_region(int8=0.5, int8_token=0.4), FUSED)
    tried = [Tried(next_likely(menu, [], builds=5), passes=True, ratio=0.6)]
    assert next_likely(menu, tried, builds=9).name == "all int8 and -fuse=on"


def test_a_miss_that_the_head_may_have_caused_brings_in_no_format_that_promises_little():
    savings, losses = by_region(w8=0.03, int8=0.3), by_region(int8=0.4)
    savings["head"]["rescored"] = 0.1
    losses["head"]["rescored"] = 5
    tried = play(Menu(savings, bits={"w8": 8, "int8": 8, "rescored": 4}), losses, builds=5)
    assert names(tried)[:2] == ["all int8, with rescored where it applies", "all int8"]


@pytest.mark.parametrize(
    ("bounds_answers", "builds", "is_built"), [(True, 15, True), (True, 5, False), (False, 15, False)]
)
def test_under_a_bound_on_answers_the_head_alone_is_built_to_fall_back_on(bounds_answers, builds, is_built):
    savings = by_region(w8=0.5)
    savings["head"]["rescored"] = 0.3
    menu = Menu(savings, bits={"w8": 8, "rescored": 4}, judges_answers=True, is_bounded=bounds_answers)
    menu = replace(menu, keep_answers=("rescored",))
    assert ({"head": "rescored"} in [each.recipe.changes for each in play(menu, {}, builds)]) == is_built


def test_the_head_alone_does_not_keep_a_careful_format_from_being_tried():
    savings, losses = by_region(int8=0.6, w8=0.28), by_region(int8=40, w8=0.3)
    savings["head"]["rescored"] = 0.16
    menu = Menu(savings, bits={"int8": 8, "w8": 8, "rescored": 4}, judges_answers=True, is_bounded=True)
    best = best_passing(play(replace(menu, keep_answers=("rescored",)), losses))
    assert best.recipe.name == "all w8, with rescored where it applies"


def test_a_careful_variant_is_the_fallback_for_a_format_that_only_just_passes():
    menu = Menu(by_region(int8=0.5, int8_token=0.45), is_bounded=True)
    assert names(play(menu, by_region(int8=0.95, int8_token=0.3))) == ["all int8", "all int8_token"]


def ten_regions():
    regions = [f"r{number}" for number in range(10)]
    menu = Menu({region: {"int8": 0.05} for region in regions}, is_bounded=True)
    return menu, {region: {"int8": 0.11} for region in regions}


def test_the_safe_recipe_is_followed_by_one_that_spends_most_of_epsilon():
    _, safe, bold, *_ = tried = play(*ten_regions())
    assert safe.share <= SAFE_SHARE < bold.share <= 1
    assert len(set(names(tried))) == len(tried)


def test_a_last_resort_keeps_some_gain_for_a_small_share_of_epsilon():
    menu, losses = ten_regions()
    recipe = reduced_to(LAST_RESORT_SHARE, menu, play(menu, losses), losses)
    assert len(recipe.changes) == 2


def test_settings_in_doubt_that_gain_are_also_built_alone_to_fall_back_on():
    menu = Menu({"a": {"int8": 0.5}}, FUSED, lossless_in_doubt=True, is_bounded=True)
    assert names(play(menu, {"a": {"int8": 0.95}}, fusing=0.7))[-1] == "-fuse=on"


@pytest.mark.parametrize(("builds", "is_tried"), [(6, False), (60, True)])
def test_settings_in_doubt_leave_the_last_builds_to_a_search_that_has_more_to_gain(builds, is_tried):
    tried = play(Menu(by_region(int8=0.5), FUSED, lossless_in_doubt=True), by_region(int8=1.5), builds)
    assert any("-fuse" in each.recipe.changes for each in tried) == is_tried
