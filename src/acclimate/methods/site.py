"""What a method is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from acclimate.adapters import Adapter, Norm
from acclimate.core import SOURCE
from acclimate.data.images import Images
from acclimate.engine.loop import History, Monitor, fit
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Backbone, Settings
from acclimate.evidence.observation import Observation, observe
from acclimate.evidence.verdict import Verdict
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Objective
from acclimate.support.files import PathLike


@dataclass(frozen=True)
class Fitted:
    domain: Domain
    history: History = field(default_factory=list)
    seen: Observation | None = None  # of the checked images, if the method has looked already
    chosen: str | None = None
    candidates: dict[str, Verdict] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Site:
    """`model` is a snapshot that shares the user's weights. A method may add to it, and the user's stays as it is."""

    model: Adaptable
    name: str
    adapter: Adapter  # what the user asked for, built and untrained
    images: Images  # with labels only if the method may read them
    checked: Images  # for the summary and the verdict
    settings: Mapping[str, Any] = field(default_factory=dict)  # the user's, which override a method's
    source: Images | None = None
    backbone: Backbone = "frozen"
    bank: Sequence[str] = ()
    checkpoint: PathLike | None = None
    monitor: Monitor | None = None
    copies: int = 0  # warped ones of each checked image

    @cached_property
    def given(self) -> Settings:
        return Settings.parse(self.settings, "Settings")

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.choose(self.given.device, self.given.precision)

    @cached_property
    def before(self) -> Observation:
        return observe(self.model, SOURCE, self.checked, self.runtime, self.given.seed, self.copies)

    def unchanged(self) -> Adapter:
        """An adapter that changes nothing. One of another kind would take many bytes to say so."""
        return self.model.built(self.adapter if isinstance(self.adapter, Norm) else Norm())

    def observe(self, domain: Domain) -> Observation:
        self.model.put(self.name, domain)
        return observe(self.model, self.name, self.checked, self.runtime, self.given.seed, self.copies)

    def fit(
        self,
        start: Adapter,
        objectives: Sequence[Objective],
        settings: Mapping[str, Any],
        images: Images | None = None,
        checkpoint: PathLike | None = None,
    ) -> Fitted:
        """Train a copy of `start`. An objective that reads the source without its data gets the site's images."""
        self.model.put(self.name, Domain(self.model.built(start)))
        data = {self.name: self.images if images is None else images}
        if any(SOURCE in objective.domains for objective in objectives):
            data[SOURCE] = data[self.name] if self.source is None or images is not None else self.source
        run: dict[str, Any] = self.given.model_dump(include={"seed", "device", "precision"}) | dict(settings)
        history = fit(
            self.model, data, objectives, backbone=self.backbone, checkpoint=checkpoint, monitor=self.monitor, **run
        )
        return Fitted(self.model.domain(self.name), history)
