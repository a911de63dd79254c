"""The one exception that bad input raises in this package."""


class WorkloadError(ValueError):
    """An instance, size or formulation that cannot be used. The message names the cause and the fix."""
