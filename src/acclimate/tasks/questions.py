"""Yes/no questions on where two results disagree, for tasks whose full labels take long to draw."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import iou

NAME = re.compile(r"((?:-?\d+\.\d+ ){4})(.*)", re.DOTALL)
UNCHANGED = 0.9  # the least IoU with the box that was asked about, since another device may compute it slightly off


class Question(NamedTuple):
    """Whether a box that only one of two results holds is right. A yes is one error less for that side."""

    corners: list[float]  # as shares of the photo's sides
    number: int  # of its class
    label: str
    side: int  # −1 for the first result, and 1 for the second
    settled: list[list[float]]  # the boxes of that class whose objects are already accounted for

    @property
    def name(self) -> str:
        """The question's name in a labelling sheet, where it follows the image's name: corners, then class."""
        return f"{' '.join(f'{value:.5f}' for value in self.corners)} {self.label}"

    def is_named(self, name: str) -> bool:
        parts = NAME.fullmatch(name)
        if parts is None or parts[2] != self.label:
            return False
        corners = torch.tensor([float(value) for value in parts[1].split()])
        return name == self.name or bool(iou(corners, torch.tensor(self.corners)) >= UNCHANGED)


class Disputes(NamedTuple):
    """The boxes on which two results for one image disagree, and those on which they agree."""

    questions: list[Question]
    agreed: Tensor  # the class of each box that both hold
