"""The page that `compare` writes, for whoever approves a release."""

from collections.abc import Mapping

from torch import Tensor

from acclimate.core import SOURCE
from acclimate.data.images import Images
from acclimate.evidence.comparison import Comparison
from acclimate.model import Adaptable
from acclimate.reports.pages import galleries, write_page
from acclimate.reports.words import leading
from acclimate.support.files import PathLike


def write_comparison(
    path: PathLike, model: Adaptable, result: Comparison, images: Images, outputs: Mapping[str, Tensor], seed: int
) -> None:
    """The details are of the adapter that the recommendation names."""
    best = leading(result.adapters)
    shown = galleries(model, images, outputs[SOURCE], outputs[best.domain], seed) if best.scores else {}
    write_page(path, "comparison.html", r=result, best=best, galleries=shown, points=model.task.in_points)
