"""One update of the weights. `fit` and streams both take their steps here."""

import torch
from torch import Tensor, nn

from acclimate.engine.settings import Settings
from acclimate.engine.step import Step


class Trainer:
    """Takes optimiser steps. `forward` is `step` itself, or its DDP wrapper when there are several processes."""

    def __init__(self, step: Step, settings: Settings, forward: nn.Module | None = None, fused: bool = True) -> None:
        self._step, self._settings, self._forward = step, settings, step if forward is None else forward
        self.optimiser = step.optimiser(fused)

    @torch.enable_grad()
    def update(self, number: int) -> dict[str, Tensor]:
        """Returns the step's losses. If none of them depends on anything that trains, nothing changes."""
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * self._settings.schedule_at(number)
        self.optimiser.zero_grad()
        losses = self._forward(number)
        if any(loss.requires_grad for loss in losses.values()):
            torch.stack(list(losses.values())).sum().backward()
            self.optimiser.step()
            self._step.after_update(number)
        return losses
