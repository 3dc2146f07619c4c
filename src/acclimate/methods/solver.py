"""What the methods that also see the labelled source have in common."""

from typing import Any

from acclimate.adapters import Transfer
from acclimate.methods.base import Method, Objectives, Recipe
from acclimate.methods.defaults import GENTLE_RATE, needs_low_rate
from acclimate.methods.site import Site
from acclimate.objectives import Dann, Objective
from acclimate.shift.alignment import align, as_stored, mean_shift
from acclimate.tasks.records import Need

ADVERSARIAL = (0.5, 0.99)  # Adam's betas: less momentum, as the opponent keeps moving
MEASURED = 64  # source images
FOREIGN = 0.15  # deviations between the source's statistics and the stored ones


class Solver(Recipe):
    def usual(self, site: Site, objectives: list[Objective]) -> dict[str, Any]:
        usual = super().usual(site, objectives)
        is_slow = site.backbone != "frozen" and needs_low_rate(site.model) and not isinstance(site.adapter, Transfer)
        if is_slow and _discriminates_features(objectives):
            # A discriminator that learns faster than the features wins, and its loss then outweighs the source's:
            # the network gives up its classes to hide the domain. But low-rank residuals learn fast, and no source loss
            # holds them: against a slow discriminator, they map all of the site's images to one point that fools it.
            usual["objective_rate"] = usual["backbone_rate"]
        if site.model.pretrained and _has_foreign_statistics(site):
            # The head has learnt to read features under the statistics of the pretraining data. Those of a batch
            # would give it other features, even for the source's own images.
            usual["statistics"] = "stored"
        return usual


def solver(
    objectives: Objectives,
    steps: int,
    rate_share: float = 0.4,
    needs: Need | None = "classes",
    unnormalised_rate: float = GENTLE_RATE,
    **settings: Any,
) -> Method:
    """Return a method that also trains on the source, class-balanced so that its mix does not reveal the domain."""
    usual = {"balance": True, "batch_size": 32, "backbone_rate": 3e-3}
    recipe = Solver(objectives, steps, usual | settings, rate_share, unnormalised_rate)
    return Method(recipe, source="required", needs=needs)


def _discriminates_features(objectives: list[Objective]) -> bool:
    parts = (part for objective in objectives for part in objective.modules())
    return any(isinstance(part, Dann) and not part.logits for part in parts)


def _has_foreign_statistics(site: Site) -> bool:
    stored = as_stored(site.model.net)
    if not stored or site.source is None:
        return False
    sample = site.source.shuffled("statistics").take_windows(MEASURED)
    measured = align(site.model, site.unchanged(), sample, stored, (), site.runtime)
    return mean_shift(measured.moments, stored) > FOREIGN
