"""What the tuner needs of the operating system."""

from tuner.core.errors import TunerError


def require_posix() -> None:
    """Call it before importing anything that locks a file or forks a worker."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        raise TunerError("The tuner needs Linux. On Windows, install and run it inside WSL 2.") from None
