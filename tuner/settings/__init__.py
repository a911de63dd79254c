"""One frozen record of everything that the user asked for, from flags, YAML or `tune`."""

from tuner.settings.table import Settings

__all__ = ["Settings"]
