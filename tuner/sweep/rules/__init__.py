"""The rules that steer a sweep and pick its winner. Each is a function of results: none runs a job or reads a clock.

time_plan.py       how much measuring a time limit can pay for
fewer_samples.py   which samples trials are checked on when time is short
recipe_menu.py     what whole-model recipes are made from
recipes.py         which of them is built next
reduced_recipes.py how one that misses ε loses its worst regions
stopped_checks.py  which checks that were stopped early must now be completed
fallback.py        whether a safer route is at hand, should the best fail on the held-out samples
finalists.py       which routes are timed afresh
minimal_route.py   which of a winner's changes count, and what each is credited with
winner.py          which finalist wins, given the fresh timings
standing.py        whether that displaces the winner of an earlier run
other_shapes.py    at which shapes the winner is also timed
"""
