"""Paired timing and its statistics. Engines are reached only through timer functions, so all of it can be simulated."""
