"""The tuner's link to a scheduler."""

import asyncio
import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

import dask
from distributed import Client, Security
from distributed.comm.addressing import parse_address, parse_host_port

from tuner.core.errors import TunerError
from tuner.core.text import shorten

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 120
_TIMEOUT_SETTING = "distributed.comm.timeouts.connect"


def check_address(address: str) -> None:
    with contextlib.suppress(ValueError):
        scheme, place = parse_address(address)
        host, port = parse_host_port(place)
        if scheme in ("tcp", "tls") and host and " " not in host and 0 < port < 1 << 16:
            return
    raise TunerError(f"--scheduler takes an address such as tcp://host:8786 or tls://host:8786, not {address!r}.")


def one_line(error: BaseException) -> str:
    return shorten(" ".join(str(error).split()) or type(error).__name__, 300)


class Connection:
    def __init__(self, address: str, client: Any) -> None:
        self.client, self._address = client, address
        self._stream = client.scheduler_comm

    @classmethod
    async def open(cls, address: str, security: Any = None) -> "Connection":
        """Without `security`, Dask's own settings give the certificates."""
        try:
            client = Client(
                address,
                asynchronous=True,
                set_as_default=False,
                direct_to_workers=False,
                security=security or Security(),
                timeout=_connect_timeout(),
                name="tuner",
            )
            with _written_off_on_failure(client):
                return cls(address, await client)
        except Exception as error:
            cause = error.__cause__ or error
            uses_tls = address.startswith("tls") or isinstance(cause, ssl.SSLError) or "encryption" in str(error)
            check = "the address, that it is running"
            check += ", and Dask's settings under distributed.comm.tls" if uses_tls else ", and whether it needs tls://"
            # Dask opens its messages with the repr of a connector.
            reason = one_line(cause).rpartition(">: ")[2]
            raise TunerError(f"Cannot reach the Dask scheduler at {address} ({reason}).\nCheck {check}.") from None

    @property
    def is_broken(self) -> bool:
        """Dask may connect again by itself, but by then it has dropped every task."""
        return self.client.scheduler_comm is not self._stream or bool(self._stream.comm.closed())

    def lost(self) -> TunerError:
        return TunerError(
            f"The Dask scheduler at {self._address} has been lost. Every finished trial is in the cache.\n"
            "Resume with --continue, on a cluster or without one."
        )

    async def workers(self) -> list[str]:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return list(await self.client.nthreads())
        except (OSError, AttributeError):  # a client that has closed has no scheduler to ask
            raise self.lost() from None

    async def close(self) -> None:
        with _written_off_on_failure(self.client):
            await self.client.close()


@contextlib.contextmanager
def _written_off_on_failure(client: Any) -> Iterator[None]:
    """Otherwise the client would try to close itself when it is collected, on an event loop that is gone."""
    try:
        yield
    except BaseException:
        client.status = "closed"
        raise


def _connect_timeout() -> object:
    """Dask's own default is half a minute, which is long to wait for news of a typing mistake."""
    chosen = dask.config.get(_TIMEOUT_SETTING)
    is_default = chosen == dask.config.get(_TIMEOUT_SETTING, config=dask.config.merge(*dask.config.defaults))
    return _CONNECT_SECONDS if is_default else chosen
