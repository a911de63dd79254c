"""The outline of a model, which this back end reads for its knobs, layers and identities."""

from tuner.graph.outline import read_outline

__all__ = ["read_outline"]
