"""A method is a function from a site to an adapter, with what it needs."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from acclimate.data.images import Images
from acclimate.methods.defaults import GENTLE_RATE, learning_rate_for, length_for, needs_low_rate, shortened
from acclimate.methods.site import Fitted, Site
from acclimate.model import Adaptable
from acclimate.objectives import Objective, Supervised
from acclimate.support import SOURCE
from acclimate.tasks import Task
from acclimate.tasks.records import Need

SAME_CLASSES = "This method does harm where the class mix differs from the source's."
EVEN_CLASSES = "This method does harm where some classes are rare or absent."

Objectives = Callable[[Site], list[Objective]]


def keep_all(model: Adaptable, images: Images, seed: int) -> tuple[Images, Images | None]:
    return images, None


@dataclass(frozen=True)
class Method:
    run: Callable[[Site], Fitted]
    _: KW_ONLY
    labels: Literal["required", "optional", "never"] = "never"
    source: Literal["required", "optional", "backbone"] = "backbone"  # "backbone": only to train the backbone
    needs: Need | None = None  # of the task
    split: Callable[[Adaptable, Images, int], tuple[Images, Images | None]] = keep_all  # training, held out
    trains_backbone: bool = True  # if asked to
    caution: str = EVEN_CLASSES

    def suits(self, task: Task) -> bool:
        return self.needs is None or self.needs in task.offers


@dataclass(frozen=True)
class Recipe:
    """Runs a list of objectives through `fit`, with its usual length and settings."""

    objectives: Objectives
    steps: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    rate_share: float = 1.0  # of the adapter's usual learning rate; at 1, an adapter outruns a discriminator
    unnormalised_rate: float = GENTLE_RATE  # of a backbone that was trained from scratch without batch norm

    def __call__(self, site: Site) -> Fitted:
        objectives = self.objectives(site)
        if site.backbone == "frozen":
            # A loss on the source alone could train nothing.
            objectives = [objective for objective in objectives if site.name in objective.domains]
        elif site.source is not None and not any(SOURCE in objective.domains for objective in objectives):
            objectives = [Supervised(SOURCE), *objectives]
        notes: tuple[str, ...] = ()
        if objectives and site.backbone == "frozen" and site.adapter.tensors() and not [*site.adapter.parameters()]:
            objectives = []
            notes = ("The adapter has no scales or offsets to train, so it holds statistics alone.",)

        usual = self.usual(site, objectives)
        start = site.adapter if site.start is None else site.start
        if site.start is not None:
            usual = shortened(usual)
        fitted = site.fit(start, objectives, usual | dict(site.settings), checkpoint=site.checkpoint)
        return replace(fitted, notes=notes)

    def usual(self, site: Site, objectives: list[Objective]) -> dict[str, Any]:
        """Return the default settings, which the user's override."""
        # A backbone that trains on the source alone must not learn even the size of the target.
        counted = site.source if site.backbone == "source" and site.source is not None else site.images
        usual = {"adapter_rate": learning_rate_for(site.adapter, self.rate_share), **self.settings}
        usual |= length_for(site.model, counted, self.steps)
        if site.backbone != "frozen" and needs_low_rate(site.model):
            usual["backbone_rate"] = GENTLE_RATE if site.model.pretrained else self.unnormalised_rate
        return usual
