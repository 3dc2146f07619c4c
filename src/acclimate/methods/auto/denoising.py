"""A denoising filter comes before all of `auto`'s candidates, which then see the site's images through it.

It is no candidate itself: candidates are judged by their neighbours, and noisy images have misleading ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from acclimate.adapters import Adapter, Filter
from acclimate.backbones.outputs import Outputs
from acclimate.data.images import CPU, Images
from acclimate.data.noise import Effect
from acclimate.data.preprocessing import to_unit
from acclimate.engine.inputs import signature_of
from acclimate.evaluation.observation import Observation, observe
from acclimate.methods.auto.advice import MOSTLY, UNCHANGED
from acclimate.methods.auto.candidate import Step
from acclimate.methods.auto.search import SHIFTED, agreed
from acclimate.methods.denoise import denoise
from acclimate.methods.folds import MIN_FOR_FOLDS
from acclimate.methods.site import Fitted, Site
from acclimate.shift.alignment import align, as_stored, mean_shift, under_mix
from acclimate.summaries.profile import Profile
from acclimate.support import SOURCE

SAMPLE = 64  # images
GRAINY = 0.65  # clean photos have about 0.45, and faint noise gives 0.7
NEARER = 0.9  # the most that a filter may leave of the layers' distance to the source
NAME = "denoising"
ADDED = (
    "The images are grainy, so the adapter has a denoising filter, which cannot be merged into the network's weights. "
    "For an adapter without a filter, add --kind norm."
)


@dataclass(frozen=True, kw_only=True)
class Denoised(Effect):
    """Applies a fitted filter."""

    adapter: Filter

    @torch.no_grad()
    def apply(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        front = self.adapter.front()
        return front.on_pixels(images.to(front.grey.device)).to(images.device)


def graininess(images: Tensor) -> float:
    """Return the mean squared difference between adjacent pixels, over that between pixels two apart.

    It is 1 for white noise, 0.5 for sharp edges and 0.25 for smooth shading, whatever their contrast.
    """

    def squares(gap: int) -> float:
        down = images[:, :, gap:] - images[:, :, :-gap]
        across = images[..., gap:] - images[..., :-gap]
        return float(down.square().mean() + across.square().mean())

    return squares(1) / max(squares(2), 1e-12)


def filter_for(site: Site) -> Filter | None:
    """Return a denoising filter, if the images are grainy and it brings the layers' moments nearer to the source's.

    Under `--kind filter`, the moments alone decide where they are known, since resizing can hide the grain.
    """
    asked = isinstance(site.adapter, Filter)
    allowed = asked or (site.free_kind and site.effort == "full")
    if not allowed or site.start is not None or not site.model.has_traits:
        return None
    sample = site.images.shuffled("grain", site.given.seed).take_windows(SAMPLE).without_labels()
    stored = site.model.domain(SOURCE).profile
    profile = stored and Profile.restored(stored)
    reference = under_mix(profile, profile.shares) if profile else as_stored(site.model.net)
    grainy = graininess(to_unit(next(sample.batches(SAMPLE, CPU)))) >= GRAINY
    if not (grainy or (asked and reference)):
        return None
    if not (reference or asked):
        return None  # the grain may be a texture that the source has too

    def run(adapter: Adapter) -> tuple[Outputs, float]:
        _, outputs, moments = align(site.model, adapter, sample, {}, (), site.runtime)
        return outputs, float(agreed(torch.tensor(mean_shift(moments, reference))))

    outputs, before = run(site.unchanged())
    if reference and before <= SHIFTED:
        return None
    if not asked and _may_be_one_class(site, Observation.of(site.model.task, outputs, sample)):
        return None
    untrained = site.adapter if asked else site.model.built(Filter())
    adapter = denoise(replace(site, adapter=untrained, monitor=None, checkpoint=None)).domain.adapter
    assert isinstance(adapter, Filter)
    # The filter has never seen the network, so it cannot fake this by changing the class mix.
    return adapter if run(adapter)[1] <= NEARER * before else None


def _may_be_one_class(site: Site, base: Observation) -> bool:
    """Return whether the base gives most images one class, and neither labels nor `--mix` can show that to be wrong.

    Noise can push a network towards the very class that a site has, and the denoised answers are then worse.
    """
    unchecked = site.mix != "source" and int(site.images.known.sum()) < MIN_FOR_FOLDS
    return unchecked and base.classifies and float(agreed(base.decisions.mix.max())) >= MOSTLY


def behind(denoiser: Filter, site: Site, search: Callable[[Site], Fitted]) -> Fitted:
    """Run `search` on the denoised images, and return its adapter with the filter in front of it."""
    noise = site.images.noise
    denoised = Denoised(NAME, 0.0, adapter=denoiser, earlier=noise)
    images, checked = (replace(own, noise=denoised) for own in (site.images, site.checked))
    # A monitor would score these candidates without the filter that they need.
    fitted = search(replace(site, adapter=site.unchanged(), images=images, checked=checked, monitor=None))
    assert fitted.domain.adapter is not None
    assert fitted.checked is not None
    assert fitted.sampled is not None

    def raw(images: Images) -> Images:
        return replace(images, noise=noise)

    adapter = site.model.built(Filter(**denoiser.options() | fitted.domain.adapter.options()))
    adapter.restore(denoiser.tensors() | fitted.domain.adapter.tensors())
    checked = raw(fitted.checked[0])
    return replace(
        fitted,
        domain=replace(fitted.domain, adapter=adapter, signature=signature_of(site.model, site.images)),
        checked=(checked, observe(site.model, SOURCE, checked, site.runtime, site.given.seed, site.warp)),
        sampled=(raw(fitted.sampled[0]), fitted.sampled[1]),
        chosen=_named(fitted.chosen),
        candidates={_named(name): verdict for name, verdict in fitted.candidates.items()},
        scores={_named(name): score for name, score in fitted.scores.items()},
        notes=(*[ADDED] * site.free_kind, *(note for note in fitted.notes if note not in UNCHANGED)),
        rehearsal=None,  # its camera describes the denoised images
    )


def _named(candidate: str | None) -> str:
    return NAME if candidate == Step.UNCHANGED.value else f"{NAME}, then {candidate}"
