"""Deadlines for connections. uvicorn has one between two requests only, and none for a client that stops reading."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 30.0  # for a request's headers, for its body, and for a client to go on reading an answer
# A load balancer must be the one to close an idle connection, or it may send a request into one that is closing.
# Google's waits 600 seconds, and AWS's and nginx 60.
KEEP_ALIVE_SECONDS = 620


class Connection(HttpToolsProtocol):
    _unanswered = 0
    _headers_due = True  # on a new connection, and from a request's first byte to the end of its headers
    _stalled = False  # whether the client has stopped reading a response
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_deadline()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._headers_due = True
        self._restart_deadline()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._headers_due = False
        self._unanswered += 1
        self._restart_deadline()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unanswered -= 1
        self._restart_deadline()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled = True
        self._restart_deadline()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stalled = False
        self._restart_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._deadline:
            self._deadline.cancel()

    def _restart_deadline(self) -> None:
        """Restart the client's timeout. There is none while the client is waiting for a response."""
        if self._deadline:
            self._deadline.cancel()
        # Aborted, since closing would first wait for the client to read what is left.
        if self._stalled or (self._headers_due and not self._unanswered):
            self._deadline = self.loop.call_later(STALL_SECONDS, self.transport.abort)
        elif not self._unanswered:
            self._deadline = self.loop.call_later(KEEP_ALIVE_SECONDS, self.transport.abort)
