"""The server's routes. None writes a file or fetches anything."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from torch import Tensor

from acclimate.data.preprocessing import to_unit
from acclimate.model import AUTO
from acclimate.serving import protocol, requests
from acclimate.serving.batching import Batcher, Job, Reply
from acclimate.serving.fleet import Deployed, Fleet, log
from acclimate.serving.metrics import Metrics
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, listing

POLL_SECONDS = 1.0
BODY_SECONDS = 30  # so that a stalled upload cannot keep its place in the queue
DECODERS = 2  # threads; each may hold one large image

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]
Inferring = Callable[[Request, bytes, Deployed | None], Awaitable[tuple[Response, list[Reply]]]]


class Service:
    def __init__(self, fleet: Fleet, batcher: Batcher, token: str | None, queue: int) -> None:
        self._fleet, self._batcher, self._token, self._places = fleet, batcher, token, queue
        self._model, self._metrics = fleet.model, Metrics(fleet, batcher)
        self._decoders = ThreadPoolExecutor(DECODERS, "decoder")

    def app(self) -> Starlette:
        private = [
            ("/predict", "POST", self._admitted(self._predict)),
            ("/metrics", "GET", self._scrape),
            ("/v2", "GET", self._server),
            ("/v2/repository/index", "POST", self._index),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            private += [(model, "GET", self._metadata), (f"{model}/ready", "GET", self._metadata)]
            private += [(f"{model}/infer", "POST", self._admitted(self._infer))]
        routes = [Route(path, self._guarded(handler), methods=[method]) for path, method, handler in private]
        # An orchestrator's probes carry no token.
        routes += [Route(path, _healthy) for path in ("/health", "/v2/health/live", "/v2/health/ready")]
        handlers: dict[Any, Any] = {HTTPException: _refusal}
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        async def follow() -> None:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                try:
                    await asyncio.to_thread(self._fleet.refresh)
                except OSError as error:  # such as a full temporary folder; the next round tries again
                    log.warning("Cannot follow the adapters' folder: %s", error)

        tasks = [asyncio.create_task(follow()), asyncio.create_task(self._batcher.work())]
        yield
        for task in tasks:
            task.cancel()
        self._decoders.shutdown()

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if self._token and not (
                scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._token.encode())
            ):
                raise HTTPException(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})
            return await handler(request)

        return guarded

    def _admitted(self, infer: Inferring) -> Handler:
        """A request is counted, and takes its place in the queue before its body is read."""

        async def admitted(request: Request) -> Response:
            began = time.perf_counter()
            name = ""
            replies: list[Reply] = []
            try:
                deployed = self._asked_for(request)
                name = deployed.name if deployed else AUTO
                with self._place():
                    response, replies = await infer(
                        request, await asyncio.wait_for(requests.body_of(request), BODY_SECONDS), deployed
                    )
            except (HTTPException, InputError, TimeoutError, ClientDisconnect) as error:
                response = _refusal(request, error)
            except Exception:
                log.exception("A request for '%s' failed.", name)
                response = JSONResponse({"error": "The server failed; its log has the cause."}, 500)
            name = replies[0].deployed.name if len(replies) == 1 else name
            self._metrics.requests.labels(name, response.status_code).inc()
            if replies:
                self._metrics.seconds.labels(name).observe(time.perf_counter() - began)
            for served, answer in replies:
                if answer.is_class:
                    self._metrics.answers.labels(served.name, answer.label).inc()
            return response

        return admitted

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        if self._places < 1:
            raise HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        self._places -= 1
        try:
            yield
        finally:
            self._places += 1

    def _asked_for(self, request: Request) -> Deployed | None:
        """None stands for "auto"."""
        name, deployed = request.path_params.get("name") or request.query_params.get("domain"), self._fleet.deployed
        if name is None and len(deployed) > 1:
            raise HTTPException(400, f"Add ?domain=NAME. The domains are: {listing([*deployed, AUTO])}.")
        if name == AUTO:
            return None
        if (found := deployed.get(SOURCE if name is None else name)) is None:
            raise HTTPException(404, f"Unknown domain {name!r:.80}. The domains are: {listing([*deployed, AUTO])}.")
        if request.path_params.get("version", found.digest) != found.digest:
            raise HTTPException(404, f"The version of '{found.name}' is {found.digest}.")
        return found

    async def _aside(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._decoders, work)

    def _jobs(self, images: list[Tensor], deployed: Deployed | None) -> list[Job]:
        def routed(image: Tensor) -> Deployed:
            if not self._model.has_traits:
                raise InputError("This model's inputs are not images, so they cannot be routed. Name a domain.")
            return self._fleet.routed(to_unit(self._model.task.window(image[None])))[0]

        return [Job(image, deployed or routed(image)) for image in images]

    async def _predict(self, request: Request, body: bytes, deployed: Deployed | None) -> tuple[Response, list[Reply]]:
        jobs = await self._aside(lambda: self._jobs(requests.from_files(self._model, [body]), deployed))
        (reply,) = await self._batcher.replies(jobs)
        fields = await self._aside(reply.answer.fields)
        return JSONResponse(fields | {"domain": reply.deployed.name, "adapter": reply.deployed.digest}), [reply]

    async def _infer(self, request: Request, body: bytes, deployed: Deployed | None) -> tuple[Response, list[Reply]]:
        def read() -> tuple[protocol.Inference, list[Job]]:
            asked, given = protocol.parse(body, request.headers.get(protocol.JSON_LENGTH))
            images = (
                requests.from_array(model, given)
                if isinstance(given, np.ndarray)
                else requests.from_files(model, given)
            )
            return asked, self._jobs(images, deployed)

        model, name = self._model, request.path_params["name"]
        asked, jobs = await self._aside(read)
        replies = await self._batcher.replies(jobs)
        return await self._aside(lambda: protocol.respond(asked, name, replies, model)), replies

    async def _metadata(self, request: Request) -> Response:
        deployed = self._asked_for(request)
        about = protocol.metadata(self._model, request.path_params["name"], deployed.digest if deployed else AUTO)
        return JSONResponse(about | {"ready": True})

    async def _index(self, request: Request) -> Response:
        return JSONResponse(
            [{"name": n, "version": d.digest, "state": "READY"} for n, d in self._fleet.deployed.items()]
        )

    async def _server(self, request: Request) -> Response:
        return JSONResponse(
            {"name": "acclimate", "version": version("acclimate"), "extensions": ["binary_tensor_data"]}
        )

    async def _scrape(self, request: Request) -> Response:
        return Response(await asyncio.to_thread(self._metrics.text), media_type=CONTENT_TYPE_LATEST)


async def _healthy(request: Request) -> Response:
    return JSONResponse({"live": True, "ready": True})


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, InputError):
        return JSONResponse({"error": str(error)}, 400)
    return JSONResponse({"error": f"The body did not arrive within {BODY_SECONDS} seconds."}, 408)
