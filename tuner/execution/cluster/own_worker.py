"""A worker that the tuner has started. It ends when its standard input closes, so it cannot outlive the tuner."""

import asyncio
import logging
import os
import sys
import threading


def main() -> None:
    threading.Thread(target=_end_with_the_tuner, daemon=True).start()
    asyncio.run(_serve(*sys.argv[1:]))


def _end_with_the_tuner() -> None:
    os.read(0, 1)
    os._exit(0)


async def _serve(address: str, name: str, folder: str) -> None:
    # Dask takes a second to load, and the tuner may go meanwhile.
    import dask
    from distributed import Security, Worker

    from tuner.execution.cluster.own_cluster import DASK_SETTINGS, LOOPBACK

    dask.config.set(DASK_SETTINGS)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    security = Security(require_encryption=False)
    worker = await Worker(
        address, **LOOPBACK, name=name, nthreads=1, memory_limit=0, local_directory=folder, security=security
    )
    worker.http_server.stop()
    await worker.finished()
