"""The rules that pick a sweep's winner. Each is a function of results: none runs a job, reads a clock or words a line.

finalists.py       which routes are timed afresh
minimal_route.py   which of a winner's changes count, and what each is credited with
winner.py          which finalist wins, given the fresh timings
standing.py        whether that displaces the winner of an earlier run
other_shapes.py    at which shapes the winner is also timed
"""
