"""What came of trying one assumption."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """After a warning the tuner copes, at some cost. After a failure its results cannot be trusted."""

    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
