"""One thread runs the network, on whatever has arrived meanwhile, for all domains at once."""

import asyncio
import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.data.preprocessing import to_unit
from acclimate.engine.inference import infer_mixed
from acclimate.engine.runtime import Runtime
from acclimate.model import Adaptable
from acclimate.serving.fleet import Deployed
from acclimate.summaries.traits import traits
from acclimate.support import SOURCE
from acclimate.tasks.answers import Answer


class Job(NamedTuple):
    image: Tensor  # as the model takes it, in bytes or from 0 to 1
    deployed: Deployed


class Reply(NamedTuple):
    deployed: Deployed
    answer: Answer


class Batcher:
    """Nothing waits for a batch to fill: a lone request runs at once, and batches grow with the load."""

    def __init__(self, model: Adaptable, runtime: Runtime, size: int) -> None:
        self._model = model
        self._runtime = runtime
        self._size = min(size, model.task.defaults.at_once or size)
        self._waiting: asyncio.Queue[tuple[Job, asyncio.Future[Reply]]] = asyncio.Queue()
        self.batches = 0

    async def replies(self, jobs: Sequence[Job]) -> list[Reply]:
        futures = [asyncio.get_running_loop().create_future() for _ in jobs]
        for entry in zip(jobs, futures, strict=True):
            self._waiting.put_nowait(entry)
        return await asyncio.gather(*futures)

    async def work(self) -> None:
        with ThreadPoolExecutor(1, "network") as thread:
            while True:
                batch = [await self._waiting.get()]
                batch += [self._waiting.get_nowait() for _ in range(min(self._size - 1, self._waiting.qsize()))]
                results = await asyncio.get_running_loop().run_in_executor(
                    thread, self._tried, [job for job, _ in batch]
                )
                self.batches += 1
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():  # its client may have gone
                        future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)

    def _tried(self, jobs: list[Job]) -> Sequence[Reply | Exception]:
        """One job's fault must not fail the others in its batch."""
        try:
            return self.run(jobs)
        except Exception as error:
            return [error] if len(jobs) == 1 else [self._tried([job])[0] for job in jobs]

    @torch.no_grad()
    def run(self, jobs: Sequence[Job]) -> list[Reply]:
        # Under their digests, as an old and a new adapter of one name may meet in a batch.
        model = copy.copy(self._model)
        names = [SOURCE if job.deployed.name == SOURCE else job.deployed.digest for job in jobs]
        for name, job in zip(names, jobs, strict=True):
            model.put(name, job.deployed.domain)
        # A lone image stays in bytes, as it may be large.
        images = jobs[0].image[None] if len(jobs) == 1 else torch.stack([to_unit(job.image) for job in jobs])
        answers = model.task.answers(infer_mixed(model, names, images, self._runtime), model.classes)
        if model.has_traits:
            looks = traits(to_unit(model.task.window(images))).tolist()
            for job, values, answer in zip(jobs, looks, answers, strict=True):
                job.deployed.window.append((values, answer.group))
        return [Reply(job.deployed, answer) for job, answer in zip(jobs, answers, strict=True)]
