"""Knobs, route expressions and searches. Only the names in `__all__` are public."""

from routes.errors import RouteError
from routes.expression import parse
from routes.knobs import Knobs
from routes.searches import make_search

__all__ = ["Knobs", "RouteError", "make_search", "parse"]
