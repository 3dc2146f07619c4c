"""The server's routes. None keeps a file or fetches anything."""

import asyncio
import contextlib
import hmac
import threading
from collections.abc import AsyncIterator
from functools import partial
from importlib.metadata import version
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from acclimate.model import AUTO
from acclimate.serving import protocol
from acclimate.serving.fleet import Deployed, Fleet
from acclimate.serving.inferring import Inference, domain_of, error_response
from acclimate.serving.lanes import Lanes
from acclimate.serving.metrics import Metrics

DISK_SECONDS = 2  # how long shutdown waits for a read of the folder


def make_app(fleet: Fleet, lanes: Lanes, token: str | None, queue: int) -> Starlette:
    metrics = Metrics(fleet, [lane.batcher for lane in lanes.both])
    inference = Inference(fleet, lanes, metrics, queue)

    async def health(request: Request) -> Response:
        return JSONResponse({"live": True, "ready": fleet.ready})

    async def readiness(request: Request) -> Response:
        return JSONResponse({"live": True, "ready": fleet.ready}, 200 if fleet.ready else 503)

    async def metadata(request: Request) -> Response:
        domain = domain_of(fleet, request)
        digest = domain.digest if isinstance(domain, Deployed) else AUTO
        return JSONResponse(protocol.metadata(fleet.model, request.path_params["name"], digest) | {"ready": True})

    async def index(request: Request) -> Response:
        served = fleet.now
        ready = [{"name": name, "version": one.digest, "state": "READY"} for name, one in served.deployed.items()]
        return JSONResponse(ready + [{"name": name, "state": "UNAVAILABLE"} for name in sorted(served.unreadable)])

    async def server(request: Request) -> Response:
        return JSONResponse(
            {"name": "acclimate", "version": version("acclimate"), "extensions": ["binary_tensor_data"]}
        )

    async def scrape(request: Request) -> Response:
        return Response(await asyncio.to_thread(generate_latest, metrics), media_type=CONTENT_TYPE_LATEST)

    private = partial(Route, middleware=[Middleware(_authorised, token)] if token else [])
    routes = [
        # An orchestrator's probes carry no token.
        Route("/health", health),
        Route("/v2/health/live", health),
        Route("/v2/health/ready", readiness),
        private("/predict", inference, methods=["POST"]),
        private("/metrics", scrape),
        private("/v2", server),
        private("/v2/repository/index", index, methods=["POST"]),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [private(model, metadata), private(f"{model}/ready", metadata)]
        routes.append(private(f"{model}/infer", inference, methods=["POST"]))
    handlers: dict[Any, Any] = {HTTPException: error_response, MemoryError: error_response}
    lifespan = partial(_lifespan, fleet, lanes)
    return Starlette(routes=routes, middleware=[Middleware(_stoppable)], exception_handlers=handlers, lifespan=lifespan)


@contextlib.asynccontextmanager
async def _lifespan(fleet: Fleet, lanes: Lanes, app: Starlette) -> AsyncIterator[None]:
    # A daemon, since a read from a dead network drive may never return.
    follower = threading.Thread(target=fleet.follow, name="follower", daemon=True)
    follower.start()
    workers = [asyncio.create_task(lane.batcher.work()) for lane in lanes.both]
    try:
        yield
    finally:
        fleet.stopping.set()
        await asyncio.to_thread(follower.join, DISK_SECONDS)
        for worker in workers:
            worker.cancel()


def _authorised(app: ASGIApp, token: str) -> ASGIApp:
    """Wrap the app so that it refuses a request without the bearer token."""

    async def authorised(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Request(scope).headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())):
            raise HTTPException(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)

    return authorised


def _stoppable(app: ASGIApp) -> ASGIApp:
    """Wrap the app so that responses cancelled at shutdown end quietly, without a traceback."""

    async def stoppable(scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    return stoppable
