"""The page that `compare` writes, for whoever approves a release."""

from collections.abc import Mapping, Sequence

from acclimate.evaluation.comparison import Comparison
from acclimate.model import Adaptable
from acclimate.reports.overlays import Overlay, legend_of
from acclimate.reports.pages import Tile, write_page
from acclimate.reports.words import leading
from acclimate.support.files import PathLike


def write_comparison(
    path: PathLike, model: Adaptable, result: Comparison, galleries: Mapping[str, Sequence[Tile | Overlay]]
) -> None:
    """The details, and the galleries, are of the adapter that the recommendation names."""
    about = {"points": model.task.in_points, "legend": legend_of(model)}
    write_page(path, "comparison.html", r=result, best=leading(result.adapters), galleries=galleries, **about)
