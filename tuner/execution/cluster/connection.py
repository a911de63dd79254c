"""Reaching a Dask scheduler, or saying why it cannot be reached."""

import re
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.text import shorten

_CONNECT_SECONDS = 10


def connect(address: str, security: Any = None) -> Any:
    """A client. Without `security`, Dask's own settings give the certificates."""
    from dask import config
    from distributed import Client

    if not ((parts := re.fullmatch(r"(tcp://|tls://)?[^\s/]+:(\d{1,5})", address)) and 0 < int(parts[2]) < 1 << 16):
        raise TunerError(f"--scheduler takes an address such as tcp://host:8786 or tls://host:8786, not {address!r}.")
    timeout = config.get(setting := "distributed.comm.timeouts.connect")
    if timeout == config.get(setting, config=config.merge(*config.defaults)):
        timeout = _CONNECT_SECONDS  # Dask's half a minute is long to wait for news of a typing mistake
    try:
        return Client(address, set_as_default=False, direct_to_workers=False, security=security, timeout=timeout)
    except Exception as error:
        uses_tls = parts[1] == "tls://" or re.search("SSL|encryption", f"{error} {error.__cause__!r}")
        check = "Dask's settings under distributed.comm.tls" if uses_tls else "whether it needs tls://"
        problem = f"Cannot reach the Dask scheduler at {address} ({one_line(error.__cause__ or error)})"
        raise TunerError(f"{problem}. Check the address, that it is running, and {check}.") from None


def one_line(error: BaseException) -> str:
    """Without the repr of a connector, with which Dask opens its messages."""
    return shorten(" ".join(str(error).split()).rpartition(">: ")[2] or type(error).__name__, 300)
