"""For a task whose labels take long to draw: asking a person only what decides between two results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from acclimate.data.images import Images


class Question:
    """Whether something is right that only one of two results holds. A yes is one error less for that side."""

    side: int  # −1 for the first result, and 1 for the second

    @property
    def name(self) -> str:
        """What a sheet calls it, after its image."""
        raise NotImplementedError

    @property
    def text(self) -> str:
        raise NotImplementedError

    def is_named(self, name: str) -> bool:
        raise NotImplementedError

    def picture(self, photo: Tensor) -> Tensor:
        raise NotImplementedError


class Labelling:
    def questions(self, first: Any, second: Any, classes: Sequence[str]) -> list[Question]:
        """About two results of one image."""
        raise NotImplementedError

    def write_archive(self, path: Path, images: Images, classes: Sequence[str]) -> None:
        """A .zip of the images, as a labelling tool imports it."""
        raise NotImplementedError
