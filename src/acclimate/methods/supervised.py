"""The task's own loss on the site's labels (Schneider et al. 2018)."""

from dataclasses import replace

from acclimate.data.images import Images
from acclimate.evaluation.observation import Observation
from acclimate.methods.base import Method, Recipe
from acclimate.methods.defaults import hold_out
from acclimate.methods.folds import MIN_FOR_FOLDS, cross_validated
from acclimate.methods.site import Fitted, Site
from acclimate.objectives import Objective, Supervised

STEPS = 1100
UNSCORED = "No image could be held out, so there is no score: one on training images would mislead."


class Scored(Recipe):
    """A recipe that is scored by two-fold cross-validation, with shorter runs, if no images were held out."""

    def __call__(self, site: Site) -> Fitted:
        fitted = super().__call__(site)
        if site.held_out:
            return fitted
        if site.backbone != "frozen" or len(site.checked) < MIN_FOR_FOLDS:
            return replace(fitted, notes=(*fitted.notes, UNSCORED))
        steps = (fitted.domain.training["settings"]["steps"] + 1) // 2

        def run(train: Images, test: Images) -> Observation:
            half = replace(
                site,
                images=train,
                start=None,
                settings={**site.settings, "steps": steps},
                checkpoint=None,
                monitor=None,
            )
            return site.observe(Recipe.__call__(self, half).domain, test)

        return replace(fitted, seen=cross_validated(site.checked, 2, run), cross_validated=True)


def objectives(site: Site) -> list[Objective]:
    model = site.model
    return [Supervised(site.name, augment=model.inputs.perturb if model.task.defaults.augment else None)]


SUPERVISED = Method(
    Scored(objectives, steps=STEPS), labels="required", split=lambda model, images, seed: hold_out(images, seed)
)
