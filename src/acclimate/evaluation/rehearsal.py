"""The summary of a camera transform that was fitted to make source images look like the site's."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass

from torch import Tensor


@dataclass
class Rehearsal:
    differences: tuple[str, ...]  # of the site's images from the source's, such as "darker"
    summary: str  # those in a sentence
    distance: float  # between the source's traits and the site's, in deviations over images
    explained: float  # the share of that distance which the camera removes
    zoom: float  # how much larger things look at the site
    shown: InitVar[Mapping[str, Tensor]]  # N×C×H×W by caption. It is no field, so that no record or JSON holds images.

    def __post_init__(self, shown: Mapping[str, Tensor]) -> None:
        self.pictures = shown


def in_a_sentence(differences: tuple[str, ...]) -> str:
    if not differences:
        return "The fitted camera shows no clear difference from the source's."
    *others, last = differences
    listed = f"{', '.join(others)} and {last}" if others else last
    return f"Compared with the source's, the site's images are {listed}."
