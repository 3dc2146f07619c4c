"""`serve`: one copy of the network answers for a folder of adapters."""

import contextlib
import ipaddress
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.model import Adaptable
from acclimate.serving.fleet import Fleet
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, require
from acclimate.support.files import PathLike

STOP_SECONDS = 15  # for the requests in flight; Kubernetes kills a pod after 30


def serve(
    model: Adaptable,
    adapters: PathLike | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    no_token: bool = False,
    batch_size: int = 16,
    queue: int = 128,
    device: str = "auto",
    precision: Precision = "auto",
    on_ready: Callable[[dict[str, Any]], None] | None = None,
) -> None:
    """Serve the model's domains over HTTP until Ctrl-C or SIGTERM. Open requests then get 15 seconds to finish.

    Args:
        adapters: A folder. Each NAME.safetensors in it is served for as long as it lies there.
        port: 0 takes a free port.
        token: The bearer token that requests need. An address other than loopback requires one.
        no_token: Whether to waive that requirement.
        queue: The most requests at a time.
        on_ready: Gets the "url" and the "domains" once the port is open.

    Example:
        >>> acclimate.serve(model, "adapters", port=8000)
    """
    uvicorn, *_ = (require(name, "serve") for name in ("uvicorn", "httptools", "starlette", "prometheus_client"))
    from acclimate.serving.connections import KEEP_ALIVE_SECONDS, Connection
    from acclimate.serving.lanes import Lanes
    from acclimate.serving.routes import make_app

    if min(batch_size, queue) < 1:
        raise InputError("The batch size and the queue must be at least 1.")
    if token is not None and not (token.isascii() and token.isprintable() and token.strip() == token != ""):
        raise InputError("The token must be printable ASCII, not empty, and without spaces at its ends.")
    family, address = _address(host, port)
    if not (token or no_token or ipaddress.ip_address(address[0]).is_loopback):
        raise InputError(f"Others can reach {host}, so it needs a token. Set ACCLIMATE_TOKEN, or waive it: --no-token.")
    model.check_trained()
    model.check_base(model.domains)
    runtime = Runtime.choose(device, precision)
    fleet = Fleet(model.on(runtime.device), None if adapters is None else Path(adapters))
    lanes = Lanes(fleet.model, runtime, batch_size)
    lanes.small.batcher.warm_up(fleet.now.deployed[SOURCE])

    config = uvicorn.Config(
        make_app(fleet, lanes, token, queue),
        http=Connection,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=STOP_SECONDS,
        log_level="warning",
        access_log=False,
        server_header=False,
    )
    try:
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body waits 40 ms for its headers
    # uvicorn raises the signal again once it has finished.
    with listener, contextlib.closing(lanes), contextlib.suppress(KeyboardInterrupt):
        if on_ready:
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            on_ready({"url": url, "domains": list(fleet.now.deployed)})
        uvicorn.Server(config).run([listener])


def _address(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port < 2**16:
        raise InputError(f"A port lies between 0 and 65535, and {port} does not.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on '{host}': it is not an address of this machine.") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address
