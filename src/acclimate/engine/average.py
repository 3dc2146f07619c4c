"""An exponential moving average (EMA) of the trained parameters, used as the teacher and as the final weights."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn


class Average(nn.Module):
    """An EMA of parameters only. Batch norm statistics cannot be averaged with them, so they are re-estimated."""

    def __init__(self, parameters: Iterable[nn.Parameter], decay: float, teacher_every: int) -> None:
        super().__init__()
        self._live, self._decay, self._every = list(parameters), decay, teacher_every
        for number, parameter in enumerate(self._live):
            for role in ("mean", "teacher"):
                self.register_buffer(f"{role}{number}", parameter.detach().clone())

    def teacher(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The teacher's version of those `tensors` that are trained."""
        mine = {id(live): copy for live, copy in zip(self._live, self._copies("teacher"), strict=True)}
        return {name: mine[id(tensor)] for name, tensor in tensors.items() if id(tensor) in mine}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The decay grows to its setting, or the starting weights would dominate a short run.
        decay = min(self._decay, (1 + step) / (10 + step))
        for mean, teacher, live in zip(self._copies("mean"), self._copies("teacher"), self._live, strict=True):
            mean.lerp_(live, 1 - decay)
            if (step + 1) % self._every == 0:
                teacher.copy_(mean)

    @torch.no_grad()
    def adopt(self) -> None:
        for live, mean in zip(self._live, self._copies("mean"), strict=True):
            live.copy_(mean)

    def _copies(self, role: str) -> list[Tensor]:
        return [self.get_buffer(f"{role}{number}") for number in range(len(self._live))]
