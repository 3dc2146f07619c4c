"""Saving a run part-way. Batches and dropout follow from the step number, so no random state is needed."""

import time
from collections import deque
from pathlib import Path
from typing import Any

import torch

from acclimate.engine.settings import LOG_EVERY, Settings
from acclimate.engine.step import Step
from acclimate.model import formats
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike

INTERVAL = 30.0  # seconds
MAX_COST = 0.02  # of the run's time
SLOW = 1.0  # seconds a step


class Checkpoint:
    """Saves and resumes a run. `run` identifies the model, data and objectives, as JSON values."""

    def __init__(
        self,
        path: PathLike,
        settings: Settings,
        run: dict[str, Any],
        step: Step,
        optimiser: torch.optim.Optimizer,
    ) -> None:
        self._path, self._settings, self._run = Path(path), settings, run
        self._step, self._optimiser = step, optimiser
        self._asked = time.monotonic()
        self._due = self._asked + INTERVAL
        self._seconds = deque([0.0], maxlen=2)  # the last two steps' times; the first step is slow from warm-up

    def resume(self) -> tuple[int, list[dict[str, float]]]:
        """Load the file if there is one. Returns the steps already taken and their history."""
        if not self._path.exists():
            return 0, []
        header, tensors = formats.read(self._path, formats.CheckpointHeader)
        then = Settings.parse(header.settings, str(self._path)).model_dump() | header.run
        now = self._settings.model_dump() | self._run
        # A checkpoint of an earlier release records less, and is held to what it does record.
        if changed := [name for name in now if name != "device" and now[name] != then.get(name, now[name])]:
            raise InputError(
                f"{self._path} is a checkpoint of another run: they differ in {listing(changed)}. "
                "Repeat the first command, or start afresh."
            )
        self._step.load_state_dict({k[5:]: t for k, t in tensors.items() if k.startswith("step/")})
        state = self._optimiser.state_dict()
        for key, tensor in tensors.items():
            if key.startswith("adam/"):
                _, index, name = key.split("/")
                state["state"].setdefault(int(index), {})[name] = tensor
        self._optimiser.load_state_dict(state)
        for parameter, moments in self._optimiser.state.items():
            # Fused Adam walks raw memory, so the moments need their parameter's layout back.
            for name in moments.keys() - {"step"}:
                moments[name] = torch.empty_like(parameter).copy_(moments[name])
        return header.step, list(header.history)

    def save_if_due(self, done: int, history: list[dict[str, float]]) -> None:
        """Save the run if waiting for the next chance would overshoot the interval. Called after each step.

        A save between two history entries loses part of a mean loss, so only runs with slow steps save there.
        """
        start = time.monotonic()
        self._seconds.append(start - self._asked)
        self._asked, pace = start, min(self._seconds)
        every = 1 if pace > SLOW else LOG_EVERY
        if done % every or start + every * pace < self._due:
            return
        tensors = {f"step/{name}": tensor for name, tensor in self._step.state_dict().items()}
        for index, moments in self._optimiser.state_dict()["state"].items():
            tensors |= {f"adam/{index}/{name}": tensor for name, tensor in moments.items()}
        settings = self._settings.model_dump(mode="json")
        header = formats.CheckpointHeader(step=done, settings=settings, run=self._run, history=history)
        formats.write(self._path, header, tensors)
        self._asked = time.monotonic()
        self._due = start + max(INTERVAL, (self._asked - start) / MAX_COST)
