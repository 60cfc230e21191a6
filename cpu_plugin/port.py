"""Keeps the API server's port out of the engine that is forked from it.

An engine that outlived its server would hold the port, and no new server could take it.
This is a patch because vLLM binds first and has no hook between that and the fork.
Delete it when vLLM closes the socket in a forked engine.
"""

import os
import socket
from typing import Any

from vllm.entrypoints.launchers import launcher

from platform_plugins.mixing import Stock, patch


def close_the_port_in_forks() -> None:
    def create(stock: Stock, *args: Any, **kwargs: Any) -> socket.socket:
        listener: socket.socket = stock(*args, **kwargs)
        # More API servers are spawned, which hands them the socket with no such hook.
        os.register_at_fork(after_in_child=listener.close)
        return listener

    for name in ("create_server_socket", "create_server_unix_socket"):
        patch(launcher, name)(create)
