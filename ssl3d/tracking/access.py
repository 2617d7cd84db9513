"""MLflow has no login, and all users of a login node share its loopback. Linux tells who connects."""

import os
from pathlib import Path

_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
_ESTABLISHED = "01"


def is_another_user(client_port: int, server_port: int) -> bool:
    """Tell whether a loopback connection is another user's. Root is none: some tunnels pass through it.

    False on a system that does not list its sockets, such as macOS.
    """
    sockets = [
        line.split() for table in _TABLES if table.exists() for line in table.read_text().splitlines()[1:]
    ]
    client, server = f"0100007F:{client_port:04X}", f"0100007F:{server_port:04X}"
    owners = {
        int(user)
        for _, local, remote, state, _, _, _, user, *_ in sockets
        if local.endswith(client) and remote.endswith(server) and state == _ESTABLISHED
    }
    return bool(sockets) and not owners & {os.geteuid(), 0}
