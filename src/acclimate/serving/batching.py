"""One thread runs the network, on whatever has arrived meanwhile, for all domains at once."""

import asyncio
import copy
import threading
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.backbones.backbone import Tap
from acclimate.backbones.views import make_view
from acclimate.data.images import stacked
from acclimate.data.preprocessing import to_unit
from acclimate.engine.inference import infer_mixed
from acclimate.engine.runtime import Runtime
from acclimate.model import Adaptable
from acclimate.serving.fleet import Deployed
from acclimate.shift.drift import Sample
from acclimate.summaries.content import sketch
from acclimate.summaries.traits import traits
from acclimate.tasks.answers import Answer

BATCH_VALUES = 2**24  # of the images in one batch, which for a detector are still at their full size


class Job(NamedTuple):
    image: Tensor  # as the model takes it, in bytes or from 0 to 1
    deployed: Deployed
    abandoned: threading.Event  # shared by the jobs of a request


class Reply(NamedTuple):
    deployed: Deployed
    answer: Answer


class AbandonedError(Exception):
    """Every client of a batch has gone."""


class Batcher:
    """Batches waiting images without a delay: a lone request runs at once, and batches grow with the load."""

    def __init__(self, model: Adaptable, runtime: Runtime, size: int) -> None:
        # A private module tree over the same weights. The views of its domains inherit the hook that keeps features.
        self._model = model.with_net(make_view(model.net, {}))
        self._tap = _SharedTap(self._model.net, replace(model.backbone, heads=()))
        self._runtime = runtime
        self._size = min(size, model.task.defaults.at_once or size)
        self._thread = ThreadPoolExecutor(1, "network")
        self._waiting: deque[tuple[Job, asyncio.Future[Reply]]] = deque()
        self._arrived = asyncio.Event()
        self.batches = 0

    def warm_up(self, source: Deployed) -> None:
        """Run the slow first passes: one domain, then two, which also tests whether domains can share a pass."""
        image = torch.zeros(self._model.inputs.shape)
        jobs = [Job(image, Deployed(source.name, source.domain, ""), threading.Event()) for _ in range(2)]
        for count in {1, min(2, self._size)}:
            self._thread.submit(self._run, jobs[:count]).result()

    async def replies(self, images: Sequence[Tensor], domains: Sequence[Deployed]) -> list[Reply]:
        """Queue the images and return their replies. Cancelling drops queued images, and awaits running ones."""
        abandoned = threading.Event()
        futures = [asyncio.get_running_loop().create_future() for _ in images]
        self._waiting += zip(map(partial(Job, abandoned=abandoned), images, domains), futures, strict=True)
        self._arrived.set()
        try:
            await asyncio.wait(futures)
            return await asyncio.gather(*futures)
        except asyncio.CancelledError:
            abandoned.set()
            queued = {future for job, future in self._waiting if job.abandoned is abandoned}
            self._waiting = deque(entry for entry in self._waiting if entry[1] not in queued)
            await asyncio.gather(*(set(futures) - queued), return_exceptions=True)
            raise
        finally:
            futures.clear()  # or a failure's traceback would hold them in a cycle, and with them the images

    async def work(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._waiting:
                await self._next_batch()

    def close(self) -> None:
        self._thread.shutdown()

    async def _next_batch(self) -> None:
        shape = self._waiting[0][0].image.shape
        most = max(1, min(self._size, BATCH_VALUES // shape.numel()))
        count = len(list(takewhile(lambda entry: entry[0].image.shape == shape, islice(self._waiting, most))))
        jobs, futures = zip(*(self._waiting.popleft() for _ in range(count)), strict=True)
        results: Sequence[Reply | Exception] = [AbandonedError()] * len(jobs)  # if the server stops meanwhile
        try:
            results = await asyncio.get_running_loop().run_in_executor(self._thread, self._run_or_retry, jobs)
        finally:
            self.batches += 1
            for future, result in zip(futures, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    def _run_or_retry(self, jobs: Sequence[Job]) -> Sequence[Reply | Exception]:
        """Run a batch. If it fails, retry each job alone, so that a bad job or low memory does not fail them all."""
        try:
            return self._run(jobs)
        except Exception as error:
            if len(jobs) == 1:
                return [_without_frames(error)]
        return [self._run_or_retry([job])[0] for job in jobs]

    @torch.no_grad()
    def _run(self, jobs: Sequence[Job]) -> list[Reply]:
        # Numbered, as an old and a new adapter of one name may meet in a batch.
        numbers = {deployed: number for number, deployed in enumerate(dict.fromkeys(job.deployed for job in jobs))}
        names = {deployed: f"{deployed.name} ({number})" for deployed, number in numbers.items()}
        model = copy.copy(self._model)
        for deployed, name in names.items():
            model.put(name, deployed.domain)
        # Sorted by domain, so that the features come in this order even if each domain takes a pass of its own.
        order = sorted(range(len(jobs)), key=lambda position: numbers[jobs[position].deployed])
        jobs = [jobs[position] for position in order]
        # A lone image is not copied, as it may be large.
        images = jobs[0].image[None] if len(jobs) == 1 else stacked([job.image for job in jobs])
        # Tiles and other sizes than that of training give other features than the domain's record knows.
        comparable = model.has_traits and images.shape[1:] == model.inputs.shape
        sketches: list[Tensor] = []

        def after_pass(outputs: Tensor) -> None:
            activations = self._tap.all_activations(outputs)
            if all(job.abandoned.is_set() for job in jobs):
                raise AbandonedError
            if comparable:
                sketches.append(sketch(model.task.inference.summary(outputs, activations).features))

        results = infer_mixed(model, [names[job.deployed] for job in jobs], images, self._runtime, after_pass)
        answers = model.task.display.answers(results, model.classes)
        if model.has_traits:
            pixel_traits = traits(to_unit(model.task.inference.window(images)))
            groups = torch.tensor([answer.group for answer in answers])
            sample = Sample(pixel_traits, groups, sketches[0] if len(sketches) == 1 else None)
            for job, row in zip(jobs, sample.rows(), strict=True):
                job.deployed.window.rows.append(row)
        replies = dict(zip(order, map(Reply, (job.deployed for job in jobs), answers), strict=True))
        return [replies[position] for position in range(len(jobs))]


def _without_frames(error: Exception) -> Exception:
    """Return the error with its traceback as a text note. The frames would keep the image alive in a cycle."""
    error.add_note("".join(traceback.format_exception(error)))
    error.__cause__ = None
    error.__context__ = None
    return error.with_traceback(None)


class _SharedTap(Tap):
    """A `Tap` that deep copies share, so that every view of the tapped network records its activations here."""

    def __deepcopy__(self, memo: object) -> "_SharedTap":
        return self

    def all_activations(self, outputs: Tensor) -> Tensor:
        """Return the activations of the last passes, which gave `outputs`, or `outputs` if their rows do not match."""
        seen = self._seen[::-1]
        self._seen.clear()
        parts: list[Tensor] = []
        for part in seen:
            if sum(map(len, parts)) < len(outputs) and part.shape[1:] == seen[0].shape[1:]:
                parts.insert(0, part)
        if sum(map(len, parts)) != len(outputs):
            return outputs
        return parts[0] if len(parts) == 1 else torch.cat(parts)
