"""What a method is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from acclimate.adapters import Adapter
from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.engine.loop import History, Monitor, fit
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import BackboneMode, Settings
from acclimate.evaluation.gain import Verdict
from acclimate.evaluation.observation import Observation, observe
from acclimate.evaluation.rehearsal import Rehearsal
from acclimate.evaluation.teacher import TeacherTrial
from acclimate.methods.teacher.running import Teacher
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Objective
from acclimate.summaries.memory import Memory
from acclimate.support import SOURCE
from acclimate.support.files import PathLike

Effort = Literal["quick", "full"]
Mix = Literal["unknown", "source"]


@dataclass(frozen=True)
class Fitted:
    domain: Domain
    history: History = field(default_factory=list)
    checked: tuple[Images, Observation] | None = None  # replaces the site's `checked` and `before`
    seen: Observation | None = None  # the adapter's outputs on the checked images, if already computed
    chosen: str | None = None
    candidates: dict[str, Verdict] = field(default_factory=dict)
    scores: dict[str, float | None] = field(default_factory=dict)  # what each candidate was judged by
    weights: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    sampled: tuple[Images, Outputs] | None = None  # a larger sample and its outputs, if the method ran one
    cross_validated: bool = False  # whether `seen` comes from runs that each left those images out
    rehearsal: Rehearsal | None = None  # the site's camera, if the method has fitted one
    teacher: TeacherTrial | None = None


@dataclass(frozen=True)
class Site:
    """A method's inputs. `model` is a snapshot that shares the user's weights, so adding a domain to it is safe."""

    model: Adaptable
    name: str
    adapter: Adapter  # what the user asked for, built and untrained
    images: Images  # with labels only if the method may read them
    checked: Images  # for the summary and the verdict
    settings: Mapping[str, Any] = field(default_factory=dict)  # the user's, which override a method's
    source: Images | None = None
    backbone: BackboneMode = "frozen"
    bank: Sequence[str] = ()
    checkpoint: PathLike | None = None
    monitor: Monitor | None = None
    held_out: bool = False  # whether `checked` lies outside `images`
    effort: Effort = "full"
    mix: Mix = "unknown"  # "source" if the user vouches that the site has the source's classes, in similar shares
    warp: bool = False  # whether steadiness is measured
    start: Adapter | None = None  # an earlier adapter to go on from, in a shorter run
    inherited: Sequence[Memory] = ()  # hashes of the labelled images that shaped `start`
    teacher: Teacher | None = None
    free_kind: bool = False  # whether the user named no kind, so that `auto` may add a filter

    @cached_property
    def given(self) -> Settings:
        return Settings.parse(self.settings, "Settings")

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.choose(self.given.device, self.given.precision)

    @cached_property
    def before(self) -> Observation:
        return observe(self.model, SOURCE, self.checked, self.runtime, self.given.seed, self.warp)

    def unchanged(self) -> Adapter:
        """Return an identity adapter. It is a norm adapter, since other kinds would be needlessly large."""
        return self.model.built(self.adapter.norm_only())

    def observe(self, domain: Domain, images: Images | None = None) -> Observation:
        """Run `domain` on `images`, by default the checked ones, and return its outputs and scores."""
        self.model.put(self.name, domain)
        if images is None:
            return observe(self.model, self.name, self.checked, self.runtime, self.given.seed, self.warp)
        return observe(self.model, self.name, images, self.runtime, self.given.seed, False)

    def fit(
        self,
        start: Adapter,
        objectives: Sequence[Objective],
        settings: Mapping[str, Any],
        images: Images | None = None,
        checkpoint: PathLike | None = None,
    ) -> Fitted:
        """Train a copy of `start`."""
        self.model.put(self.name, Domain(self.model.built(start)))
        data = {self.name: self.images if images is None else images}
        if self.source is not None and any(SOURCE in objective.domains for objective in objectives):
            data[SOURCE] = self.source
        run: dict[str, Any] = self.given.model_dump(include={"seed", "device", "precision"}) | dict(settings)
        history = fit(
            self.model, data, objectives, backbone=self.backbone, checkpoint=checkpoint, monitor=self.monitor, **run
        )
        return Fitted(self.model.domain(self.name), history)
