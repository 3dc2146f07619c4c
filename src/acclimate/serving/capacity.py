"""Sharing out memory among requests."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable


class Allowance:
    """A first-come, first-served semaphore over bytes or pixels. A request above the total takes all of it."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._free = total
        self._waiting: deque[tuple[int, asyncio.Event]] = deque()

    @contextlib.asynccontextmanager
    async def share(self, amount: int) -> AsyncIterator[Callable[[int], None]]:
        """Wait for `amount` and hold it. Yields `keep(n)`, which releases all but n of it early."""
        held = min(amount, self._total)

        def keep(amount: int) -> None:
            nonlocal held
            self._free += max(0, held - amount)
            held = min(held, amount)
            self._grant()

        granted = asyncio.Event()
        self._waiting.append((held, granted))
        self._grant()
        try:
            await granted.wait()
            yield keep
        finally:
            if not granted.is_set():
                self._waiting.remove((held, granted))
                held = 0
            keep(0)

    def _grant(self) -> None:
        while self._waiting and self._waiting[0][0] <= self._free:
            amount, granted = self._waiting.popleft()
            self._free -= amount
            granted.set()
