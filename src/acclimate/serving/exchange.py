"""One request, from its first byte to the last of its answer, with a bound on all that it holds meanwhile."""

import asyncio
import contextlib
import io
import tempfile
from collections.abc import Coroutine
from typing import Any, BinaryIO, TypeVar, cast

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from acclimate.serving import connections
from acclimate.serving.capacity import Allowance
from acclimate.serving.requests import MAX_BODY

CHUNK = 2**18  # bytes
FREE_BYTES = 2**20  # a body or response up to this size needs no share of the byte limits below
BODY_BYTES = 64 * 2**20  # of all longer bodies in memory together
ANSWER_BYTES = 32 * 2**20
RESERVED = 0.25  # of the places, for small requests

T = TypeVar("T")


def unavailable(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again shortly.", {"Retry-After": "1"})


class Queue:
    """The limits that all requests share: places in the queue, and bytes of bodies and responses."""

    def __init__(self, places: int) -> None:
        self.bodies = Allowance(BODY_BYTES)
        self.answers = Allowance(ANSWER_BYTES)
        self.places = asyncio.Semaphore(places)
        self.large_places = asyncio.Semaphore(places - int(RESERVED * places))


class Exchange(contextlib.AsyncExitStack):
    """One request's hold on the queue's places and bytes, which is released when its block ends."""

    def __init__(self, request: Request, queue: Queue) -> None:
        super().__init__()
        self.request = request
        self._queue = queue
        self._is_large = False

    async def take_place(self, places: asyncio.Semaphore) -> None:
        """Take one of the places, or raise at once if none is free."""
        if places.locked():
            raise unavailable("The queue is full.")
        await self.enter_async_context(places)

    async def count_as_large(self) -> None:
        if not self._is_large:
            await self.take_place(self._queue.large_places)
        self._is_large = True

    async def body(self) -> BinaryIO:
        """Receive the body. A long one goes to an unnamed temporary file, so a slow upload holds no memory."""
        headers = self.request.headers
        too_large = f"The body is over the limit of {MAX_BODY // 2**20} MiB."
        if int(headers.get("content-length", 0)) > MAX_BODY:
            raise HTTPException(413, too_large)
        if headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "Send the body without compression.")
        body = self.enter_context(tempfile.SpooledTemporaryFile(FREE_BYTES))  # noqa: SIM115
        try:
            async with asyncio.timeout(connections.STALL_SECONDS):
                async for chunk in self.request.stream():
                    if body.tell() + len(chunk) > MAX_BODY:
                        raise HTTPException(413, too_large)
                    if body.tell() + len(chunk) > FREE_BYTES:
                        await self.count_as_large()
                    body.write(chunk)
        except TimeoutError:
            late = f"The body did not arrive within {connections.STALL_SECONDS:g} seconds."
            raise HTTPException(408, late, {"Connection": "close"}) from None
        return cast(BinaryIO, body)

    async def in_memory(self, body: BinaryIO) -> bytes:
        """Return the body's bytes. A long one first waits for room."""
        if (length := body.seek(0, io.SEEK_END)) > FREE_BYTES:
            await self.enter_async_context(self._queue.bodies.share(length))
        body.seek(0)
        return body.read()

    async def until_disconnect(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, and cancel it if the client disconnects. The body must have been read."""
        working = asyncio.create_task(work)
        leaving = asyncio.ensure_future(self.request.receive())  # after the body, only a disconnect can arrive
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            raise ClientDisconnect
        finally:
            leaving.cancel()
            if working.cancel():
                await asyncio.gather(working, return_exceptions=True)
            del working  # or a failure's traceback would hold it in a cycle, and with it the body

    async def make_room_for(self, response: Response) -> None:
        if self._is_large and len(response.body) > FREE_BYTES:
            await self.enter_async_context(self._queue.answers.share(len(response.body)))


async def deliver(response: Response, send: Send) -> None:
    """Send the response in chunks, at the client's pace. The connection would otherwise buffer a full copy."""
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    for start in range(0, len(response.body), CHUNK):
        end = start + CHUNK
        chunk = bytes(response.body[start:end])
        await send({"type": "http.response.body", "body": chunk, "more_body": end < len(response.body)})
