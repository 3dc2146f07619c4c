"""Two lanes, each with its own threads and memory, so that a large image never stands in the way of a small one."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from PIL import Image
from torch import Tensor

from acclimate.data.preprocessing import to_unit
from acclimate.engine.runtime import Runtime
from acclimate.model import Adaptable
from acclimate.serving import requests
from acclimate.serving.batching import Batcher, Reply
from acclimate.serving.capacity import Allowance
from acclimate.serving.fleet import Deployed, Target
from acclimate.support.errors import InputError
from acclimate.support.heap import release_freed

DECODERS = 2  # threads of a lane
SMALL_PIXELS = 2**21  # the most that a small request decodes: a frame of 1920×1080
SMALL_PASSES = 4  # the most that a small request runs, in inputs of the model's own size
HUGE_PIXELS = 2**24  # above this, returning freed memory to the system costs comparatively no time
BLOCK_BYTES = 2**28

T = TypeVar("T")


class Lane:
    def __init__(self, model: Adaptable, runtime: Runtime, batch_size: int, pixels: int) -> None:
        self.batcher = Batcher(model, runtime, batch_size)
        self.pixels = Allowance(pixels)
        self._model = model
        self._threads = ThreadPoolExecutor(DECODERS, "decoder")

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run `work` in a decoder thread. Cancelling drops queued work, but awaits running work, which holds memory."""
        future = self._threads.submit(work)
        result = asyncio.wrap_future(future)
        try:
            await asyncio.wait([result])
            return result.result()
        except asyncio.CancelledError:
            if not future.cancel():
                await asyncio.gather(result, return_exceptions=True)
            raise
        finally:
            del future, result  # or a failure's traceback would hold them in a cycle, and with them an image

    @contextlib.asynccontextmanager
    async def replies(self, given: requests.Given, sizes: list[int], domain: Target) -> AsyncIterator[list[Reply]]:
        """Decode and run the images, and yield the replies. Their pixels stay reserved, as answers may be as large."""
        kept = kept_pixels(self._model, sizes)
        async with self.pixels.share(max(sum(sizes), kept)) as keep:
            images, domains = await self.in_thread(lambda: self._prepared(given, sizes, domain))
            keep(kept)
            try:
                replies = await self.batcher.replies(images, domains)
            finally:
                images.clear()
            yield replies

    def close(self) -> None:
        self._threads.shutdown()
        self.batcher.close()

    def _prepared(self, given: requests.Given, sizes: list[int], domain: Target) -> tuple[list[Tensor], list[Deployed]]:
        if sum(sizes) > HUGE_PIXELS:
            release_freed()  # the memory that the last huge image left behind
        images = requests.images_of(self._model, given, sizes)
        if sum(sizes) > HUGE_PIXELS:
            release_freed()  # the decoder's working memory
        if isinstance(domain, Deployed):
            return images, [domain] * len(images)
        if not self._model.has_traits:
            raise InputError("This model's inputs are not images, so they cannot be routed. Name a domain.")
        windows = (to_unit(self._model.task.inference.window(image[None])) for image in images)
        return images, [domain.deployed[domain.router(window)[0]] for window in windows]


class Lanes:
    def __init__(self, model: Adaptable, runtime: Runtime, batch_size: int) -> None:
        self._model = model
        # Pillow zeroes its usual blocks of 16 MB while it holds the GIL, which for a huge image stalls both lanes.
        # A single large block comes from the system already zeroed.
        Image.core.set_block_size(BLOCK_BYTES)
        # Enough to decode a few images while one batch runs and the next fills.
        self.small = Lane(model, runtime, batch_size, 3 * SMALL_PIXELS + 2 * batch_size * _input_pixels(model))
        self.large = Lane(model, runtime, batch_size, requests.MAX_PIXELS)
        self.both = (self.small, self.large)

    def lane_for(self, sizes: list[int]) -> Lane:
        own = _input_pixels(self._model)
        passes = sum(sizes) / own if self._model.task.inference.tiles else len(sizes)
        is_small = sum(sizes) <= max(SMALL_PIXELS, own) and passes <= SMALL_PASSES
        return self.small if is_small else self.large

    def close(self) -> None:
        for lane in self.both:
            lane.close()


def kept_pixels(model: Adaptable, sizes: list[int]) -> int:
    """Return the pixels that wait for the network: all if the task takes any size, or else its input size per image."""
    any_size = -1 in model.task.export.tensors(model.inputs.shape, model.classes).input_shape
    return sum(sizes) if any_size else len(sizes) * _input_pixels(model)


def _input_pixels(model: Adaptable) -> int:
    return math.prod(model.inputs.shape[1:] if model.preprocessing else model.inputs.shape)
