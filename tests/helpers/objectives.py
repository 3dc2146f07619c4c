"""Passes with chosen outputs, for objectives."""

from types import SimpleNamespace

import torch

from acclimate.backbones.outputs import Outputs
from acclimate.objectives import (
    Passes,
)
from acclimate.tasks import Classification, Inputs

GLYPHS = Inputs.of((1, 8, 8))


def branch(p=((0.5, 0.5),), features=((0.0,),), labels=(), teacher=((0.5, 0.5),)):
    outputs = Outputs(torch.tensor(p).log(), torch.as_tensor(features))
    return SimpleNamespace(
        outputs=lambda: outputs,
        rerun=lambda images, frozen: outputs,
        teacher=lambda images: Outputs(torch.tensor(teacher).log(), None),
        labels=torch.tensor(labels),
        images=None,
    )


def run(objective, step=0, **branches):
    return objective(
        Passes(branches, objective.labelled, shield=False, step=step, steps=10, task=Classification(), inputs=GLYPHS)
    )


def losses(objective, step=0, **branches):
    return {name: loss.item() for name, loss in run(objective, step, **branches).items()}
