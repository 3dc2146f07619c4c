"""Deadlines for connections. uvicorn has one between two requests only, and none for a client that stops reading."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 30.0  # for a request's headers, for its body, and for a client to go on reading an answer
# A load balancer must be the one to close an idle connection, or it may send a request into one that is closing.
# Google's waits 600 seconds, and AWS's and nginx 60.
KEEP_ALIVE_SECONDS = 620


class Connection(HttpToolsProtocol):
    _unanswered = 0
    _begun = False  # whether a request's headers have begun, and not ended
    _stalled = False  # whether the client has yet to read on
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(STALL_SECONDS)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._begun = True
        self._allow(STALL_SECONDS)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._begun = False
        self._unanswered += 1
        self._allow(STALL_SECONDS)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unanswered -= 1
        self._allow(KEEP_ALIVE_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled = True
        self._allow(STALL_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stalled = False
        self._allow(KEEP_ALIVE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._deadline:
            self._deadline.cancel()

    def _allow(self, seconds: float) -> None:
        """Restart the client's timeout. There is none while the client is waiting for a response."""
        if self._deadline:
            self._deadline.cancel()
        # Aborted, since closing would first wait for the client to read what is left.
        if self._stalled or (self._begun and not self._unanswered):
            self._deadline = self.loop.call_later(STALL_SECONDS, self.transport.abort)
        elif not self._unanswered:
            self._deadline = self.loop.call_later(seconds, self.transport.abort)
