"""One thread runs the network, on whatever has arrived meanwhile, for all domains at once."""

import asyncio
import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.backbones.outputs import check_outputs
from acclimate.data.preprocessing import to_unit
from acclimate.engine.runtime import Runtime
from acclimate.engine.segmenting import segment
from acclimate.model import Adaptable
from acclimate.serving.fleet import Deployed
from acclimate.shift.drift import groups_of
from acclimate.summaries.signature import traits
from acclimate.support import SOURCE


class Job(NamedTuple):
    image: Tensor  # as the model takes it, in bytes or from 0 to 1
    deployed: Deployed


class Answer(NamedTuple):
    deployed: Deployed
    prediction: Tensor  # for a segmenter, its H×W classes
    label: str
    confidence: float | None


class Batcher:
    """Nothing waits for a batch to fill: a lone request runs at once, and batches grow with the load."""

    def __init__(self, model: Adaptable, runtime: Runtime, size: int) -> None:
        self._model, self._runtime, self._size = model, runtime, 1 if model.task.spatial else size
        self._waiting: asyncio.Queue[tuple[Job, asyncio.Future[Answer]]] = asyncio.Queue()
        self.batches = 0

    async def answers(self, jobs: Sequence[Job]) -> list[Answer]:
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

    def _tried(self, jobs: list[Job]) -> Sequence[Answer | Exception]:
        """One job's fault must not fail the others in its batch."""
        try:
            return self.run(jobs)
        except Exception as error:
            return [error] if len(jobs) == 1 else [self._tried([job])[0] for job in jobs]

    @torch.no_grad()
    def run(self, jobs: Sequence[Job]) -> list[Answer]:
        # Under their digests, as an old and a new adapter of one name may meet in a batch.
        model, task = copy.copy(self._model), self._model.task
        names = [SOURCE if job.deployed.name == SOURCE else job.deployed.digest for job in jobs]
        for name, job in zip(names, jobs, strict=True):
            model.put(name, job.deployed.domain)
        if task.spatial:
            (job,), found = jobs, segment(model, jobs[0].image, names[0], self._runtime)
            label = model.classes[int(found.classes.flatten().bincount().argmax())]
            if model.has_traits:
                job.deployed.window.append((traits(to_unit(model.window_of(job.image[None])))[0].tolist(), 0))
            return [Answer(job.deployed, found.classes, label, found.confidence)]

        images = torch.stack([to_unit(job.image) for job in jobs])
        with torch.autocast(self._runtime.device.type, torch.bfloat16, enabled=self._runtime.bf16):
            outputs = model.outputs(images.to(self._runtime.device), names)
        predictions = check_outputs(task.predict(outputs).cpu(), [job.deployed.name for job in jobs])
        if model.has_traits:
            for job, values, group in zip(
                jobs, traits(images).tolist(), groups_of(task, predictions).tolist(), strict=True
            ):
                job.deployed.window.append((values, group))
        confidences = task.confidence(predictions)
        sure = [None] * len(jobs) if confidences is None else confidences.tolist()
        return list(
            map(Answer, [job.deployed for job in jobs], predictions, task.answers(predictions, model.classes), sure)
        )
