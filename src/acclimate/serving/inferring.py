"""The two routes that run the network. A request is admitted by its bytes, then by its pixels, and is counted."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial
from typing import BinaryIO, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from acclimate.model import AUTO
from acclimate.serving import protocol, requests
from acclimate.serving.batching import Reply
from acclimate.serving.exchange import FREE_BYTES, Exchange, Queue, deliver, unavailable
from acclimate.serving.fleet import Deployed, Fleet, Target, log
from acclimate.serving.lanes import Lanes
from acclimate.serving.metrics import Metrics
from acclimate.serving.records import Counters
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, lacks_memory, listing

GONE = 499  # nginx's status for a client that left. It is only ever counted.
PARSED_PIXELS = 8  # a byte of JSON takes the memory of this many pixels while it is parsed


class Parsed(NamedTuple):
    given: requests.Given
    sizes: list[int]  # in pixels
    respond: Callable[[list[Reply]], Response]


class Inference:
    """An ASGI app, and not an endpoint, so that a request keeps its resources until its response is delivered."""

    def __init__(self, fleet: Fleet, lanes: Lanes, metrics: Metrics, places: int) -> None:
        self._fleet = fleet
        self._model = fleet.model
        self._lanes = lanes
        self._metrics = metrics
        self._queue = Queue(places)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        request = Request(scope, receive)
        counters = self._metrics.unnamed
        async with Exchange(request, self._queue) as exchange:
            try:
                domain = domain_of(self._fleet, request)
                counters = domain.counters if isinstance(domain, Deployed) else self._metrics.routed
                await exchange.take_place(self._queue.places)
                work = self._respond(exchange, await exchange.body(), domain)
                response, only = await exchange.until_disconnect(work)
                counters = only or counters
                counters.add_latency(time.perf_counter() - began)
            except asyncio.CancelledError:
                response = await error_response(request, unavailable("The server is stopping."))
            except Exception as error:
                response = await error_response(request, error)
            counters.statuses[response.status_code] += 1
            await deliver(response, send)

    async def _respond(self, exchange: Exchange, body: BinaryIO, domain: Target) -> tuple[Response, Counters | None]:
        """Run the request. Return the response, and for a single image the counters of its domain."""
        parse = self._parse_v2 if "name" in exchange.request.path_params else self._parse_file
        given, sizes, respond = await parse(exchange, body)
        lane = self._lanes.lane_for(sizes)
        if lane is self._lanes.large:
            await exchange.count_as_large()
        async with lane.replies(given, sizes, domain) as replies:
            response = await lane.in_thread(partial(respond, replies))
            await exchange.make_room_for(response)
        for deployed, answer in replies:
            if answer.is_class:
                deployed.window.add_label(answer.label)
        return response, replies[0].deployed.counters if len(replies) == 1 else None

    async def _parse_file(self, exchange: Exchange, body: BinaryIO) -> Parsed:
        text = exchange.request.query_params.get("threshold")
        if text is not None and not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", text):
            raise InputError("The threshold is a score from 0 to 1.")
        threshold = None if text is None else float(text)

        def respond(replies: list[Reply]) -> Response:
            ((deployed, answer),) = replies
            return JSONResponse(answer.fields(threshold) | {"domain": deployed.name, "adapter": deployed.digest})

        return Parsed(
            [body], await self._lanes.small.in_thread(lambda: requests.sizes_of(self._model, [body])), respond
        )

    async def _parse_v2(self, exchange: Exchange, file: BinaryIO) -> Parsed:
        request = exchange.request
        body = await exchange.in_memory(file)
        json_length = protocol.json_length(body, request.headers.get(protocol.JSON_LENGTH))

        def read() -> Parsed:
            header, given = protocol.parse(body, json_length, self._model.inputs.shape)
            respond = partial(protocol.respond, header, request.path_params["name"], self._model)
            return Parsed(given, requests.sizes_of(self._model, given), respond)

        if json_length <= FREE_BYTES:
            return await self._lanes.small.in_thread(read)
        async with self._lanes.large.pixels.share(PARSED_PIXELS * json_length):
            return await self._lanes.large.in_thread(read)


def domain_of(fleet: Fleet, request: Request) -> Target:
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


async def error_response(request: Request, error: Exception) -> Response:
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
