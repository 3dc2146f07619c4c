"""The server's routes. None keeps a file or fetches anything."""

import asyncio
import contextlib
import hmac
import threading
from collections.abc import AsyncIterator, Callable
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


class Service:
    def __init__(self, fleet: Fleet, lanes: Lanes, token: str | None, queue: int) -> None:
        self._fleet = fleet
        self._lanes = lanes
        self._guards = [Middleware(_authorised, token)] if token else []
        self._metrics = Metrics(fleet, [lane.batcher for lane in lanes.both])
        self._inference = Inference(fleet, lanes, self._metrics, queue)

    def app(self) -> Starlette:
        private: list[tuple[str, str, Callable[..., Any]]] = [
            ("/predict", "POST", self._inference),
            ("/metrics", "GET", self._scrape),
            ("/v2", "GET", self._server),
            ("/v2/repository/index", "POST", self._index),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            private += [(model, "GET", self._metadata), (f"{model}/ready", "GET", self._metadata)]
            private += [(f"{model}/infer", "POST", self._inference)]
        routes = [Route(path, handler, methods=[verb], middleware=self._guards) for path, verb, handler in private]
        # An orchestrator's probes carry no token.
        routes += [Route(path, self._live) for path in ("/health", "/v2/health/live")]
        routes.append(Route("/v2/health/ready", self._ready))
        handlers: dict[Any, Any] = {HTTPException: error_response, MemoryError: error_response}
        return Starlette(
            routes=routes, middleware=[Middleware(_stoppable)], exception_handlers=handlers, lifespan=self._lifespan
        )

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        # A daemon, since a read from a dead network drive may never return.
        follower = threading.Thread(target=self._fleet.follow, name="follower", daemon=True)
        follower.start()
        workers = [asyncio.create_task(lane.batcher.work()) for lane in self._lanes.both]
        try:
            yield
        finally:
            self._fleet.stopping.set()
            await asyncio.to_thread(follower.join, DISK_SECONDS)
            for worker in workers:
                worker.cancel()

    async def _live(self, request: Request) -> Response:
        return JSONResponse({"live": True, "ready": self._fleet.ready})

    async def _ready(self, request: Request) -> Response:
        return JSONResponse({"live": True, "ready": self._fleet.ready}, 200 if self._fleet.ready else 503)

    async def _metadata(self, request: Request) -> Response:
        domain = domain_of(self._fleet, request)
        digest = domain.digest if isinstance(domain, Deployed) else AUTO
        return JSONResponse(protocol.metadata(self._fleet.model, request.path_params["name"], digest) | {"ready": True})

    async def _index(self, request: Request) -> Response:
        served = self._fleet.now
        ready = [{"name": name, "version": one.digest, "state": "READY"} for name, one in served.deployed.items()]
        return JSONResponse(ready + [{"name": name, "state": "UNAVAILABLE"} for name in sorted(served.unreadable)])

    async def _server(self, request: Request) -> Response:
        return JSONResponse(
            {"name": "acclimate", "version": version("acclimate"), "extensions": ["binary_tensor_data"]}
        )

    async def _scrape(self, request: Request) -> Response:
        return Response(await asyncio.to_thread(generate_latest, self._metrics), media_type=CONTENT_TYPE_LATEST)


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
