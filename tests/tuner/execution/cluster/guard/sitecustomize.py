"""On a process's path, this stops it from binding or connecting beyond 127.0.0.1, and from using UDP at all."""

import os
import socket
import sys


def _guard(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX:
        link, address = arguments
        # urllib3 binds to ::1 when it loads, to learn whether there is IPv6.
        if address[0] not in ("127.0.0.1", "::1") or link.type != socket.SOCK_STREAM:
            with open(os.environ["STRAY_SOCKETS"], "a") as log:
                print(event, address, file=log)
            raise RuntimeError(f"{event} {address} is not TCP on loopback")


sys.addaudithook(_guard)
