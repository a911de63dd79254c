"""Precision regions: list them, do once what all routes share, and write the model that a route asks for."""

from tuner.precision.preparation import prepare
from tuner.precision.regions import knobs
from tuner.precision.rewriting import rewrite

__all__ = ["knobs", "prepare", "rewrite"]
