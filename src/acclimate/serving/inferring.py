"""The two routes that run the network. A request is admitted by its bytes, then by its pixels, and is counted."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from acclimate.model import AUTO
from acclimate.serving import protocol, requests
from acclimate.serving.batching import Reply
from acclimate.serving.exchange import FREE_BYTES, Exchange, Queue, deliver, unavailable
from acclimate.serving.fleet import Deployed, Fleet, Served, log
from acclimate.serving.lanes import Lanes
from acclimate.serving.metrics import Metrics
from acclimate.serving.records import Tally
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, lacks_memory, listing

GONE = 499  # nginx's status for a client that left. It is only ever counted.
PARSED_PIXELS = 8  # a byte of JSON takes the memory of this many pixels while it is parsed


class Asked(NamedTuple):
    given: requests.Given
    sizes: list[int]
    respond: Callable[[list[Reply]], Response]


Reader = Callable[[Exchange, bytes], Awaitable[Asked]]


class Answering(Response):
    """A response that is computed as it is sent, so that the request keeps its resources until it is delivered."""

    def __init__(self, answer: Callable[[Send], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(send)


class Inference:
    def __init__(self, fleet: Fleet, lanes: Lanes, metrics: Metrics, places: int) -> None:
        self._fleet = fleet
        self._model = fleet.model
        self._lanes = lanes
        self._metrics = metrics
        self._queue = Queue(places)

    async def predict(self, request: Request) -> Response:
        return Answering(partial(self._answer, request, self._read_file))

    async def infer(self, request: Request) -> Response:
        return Answering(partial(self._answer, request, self._read_v2))

    async def _answer(self, request: Request, read: Reader, send: Send) -> None:
        began = time.perf_counter()
        tally = self._metrics.unnamed
        async with Exchange(request, self._queue) as exchange:
            try:
                domain = asked_for(self._fleet, request)
                tally = domain.tally if isinstance(domain, Deployed) else self._metrics.routed
                exchange.take_place()
                work = self._respond(exchange, read, await exchange.body(), domain)
                response, only = await exchange.while_wanted(work)
                tally = only or tally
                tally.latencies.add(time.perf_counter() - began)
            except asyncio.CancelledError:
                response = refusal(request, unavailable("The server is stopping."))
            except Exception as error:
                response = refusal(request, error)
            tally.statuses[response.status_code] += 1
            await deliver(response, send)

    async def _respond(
        self, exchange: Exchange, read: Reader, body: bytes, domain: Deployed | Served
    ) -> tuple[Response, Tally | None]:
        """Run the request. Return the response, and for a single image the tally of its domain."""
        asked = await read(exchange, body)
        lane = self._lanes.lane_for(asked.sizes)
        if lane is self._lanes.large:
            exchange.count_as_large()
        async with lane.replies(asked.given, asked.sizes, domain) as replies:
            response = await lane.aside(partial(asked.respond, replies))
            await exchange.make_room_for(response)
        for deployed, answer in replies:
            if answer.is_class:
                deployed.tally.add_label(answer.label)
        return response, replies[0].deployed.tally if len(replies) == 1 else None

    async def _read_file(self, exchange: Exchange, body: bytes) -> Asked:
        threshold = _threshold_in(exchange.request)

        def respond(replies: list[Reply]) -> Response:
            ((deployed, answer),) = replies
            return JSONResponse(answer.fields(threshold) | {"domain": deployed.name, "adapter": deployed.digest})

        return Asked([body], await self._lanes.small.aside(lambda: requests.sizes_of(self._model, [body])), respond)

    async def _read_v2(self, exchange: Exchange, body: bytes) -> Asked:
        json_length = protocol.json_length(body, exchange.request.headers.get(protocol.JSON_LENGTH))

        def read() -> Asked:
            asked, given = protocol.parse(body, json_length, self._model.inputs.shape)
            respond = partial(protocol.respond, asked, exchange.request.path_params["name"], self._model)
            return Asked(given, requests.sizes_of(self._model, given), respond)

        if json_length <= FREE_BYTES:
            return await self._lanes.small.aside(read)
        async with self._lanes.large.pixels.share(PARSED_PIXELS * json_length):
            return await self._lanes.large.aside(read)


def asked_for(fleet: Fleet, request: Request) -> Deployed | Served:
    """Return the domain that the request names, or the whole fleet for "auto". Raise if it is not served."""
    served = fleet.now
    name = request.path_params.get("name") or request.query_params.get("domain")
    if name in served.unreadable or (name in (None, AUTO) and not fleet.ready):
        raise unavailable("An adapter's file cannot be read at the moment.")
    if name == AUTO:
        return served
    if name is None and len(served.deployed) + len(served.unreadable) > 1:
        raise HTTPException(400, f"Add ?domain=NAME. The domains are: {listing([*served.deployed, AUTO])}.")
    if (found := served.deployed.get(SOURCE if name is None else name)) is None:
        raise HTTPException(404, f"Unknown domain {name!r:.80}. The domains are: {listing([*served.deployed, AUTO])}.")
    if request.path_params.get("version", found.digest) != found.digest:
        raise HTTPException(404, f"The version of '{found.name}' is {found.digest}.")
    return found


def refusal(request: Request, error: Exception) -> Response:
    if lacks_memory(error):
        log.warning("There was not enough memory for a request to %s.", request.url.path)
        error = unavailable("The server is short of memory.")
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, InputError):
        return JSONResponse({"error": str(error)}, 400)
    if isinstance(error, ClientDisconnect):
        return JSONResponse({"error": "The client has gone."}, GONE)
    log.error("A request to %s failed.", request.url.path, exc_info=error)
    return JSONResponse({"error": "The server failed; its log has the cause."}, 500)


def _threshold_in(request: Request) -> float | None:
    text = request.query_params.get("threshold")
    if text is not None and not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", text):
        raise InputError("The threshold is a score from 0 to 1.")
    return None if text is None else float(text)
