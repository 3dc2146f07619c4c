"""Fitting a `Camera` that gives the source's images the traits of a site's.

A site that lacks a class also differs from the source in its traits, and no camera should explain that. So the
directions in which the source's classes differ count for little, and the source is drawn under the mix that fits best.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from acclimate.data.images import CPU, Images
from acclimate.shift.camera import Camera, positions
from acclimate.shift.camera_scale import zoomed
from acclimate.shift.camera_traits import camera_traits
from acclimate.summaries.gaussian import group_means, rank_in_group, shortest_mix
from acclimate.support import parallel, progress
from acclimate.support.seeds import seeded
from acclimate.tasks.warps import cropped

PATCH = 48  # the side that is cut out of a larger image
PIXELS = 32 * 32 * 32  # of a step's patches
POOL = 12  # batches of patches that a round measures
ROUNDS, STEPS, RATE = 5, 25, 0.1
MOST_CLASSES, CLASS_PATCHES = 20, 8
DISCOUNT = 30.0  # times the covariance between the classes, which is added to that within them
PULL = 3.0  # λ: where the classes hardly differ in their traits, the site is taken to have the source's mix
RIDGE, LEAST_SPREAD = 0.2, 0.005
SPREADS = 0.3  # the weight of the traits' deviations over images, beside that of their means
PENALTY = 0.02
BETTER = 0.8  # a zoom is accepted if it leaves less than this share of the distance
SLACK = 0.25  # the share by which the misfit may grow for a simpler camera
TOLERANCE = 0.04  # a squared distance that is as good as none


@dataclass(frozen=True)
class Patches:
    pixels: Tensor  # N×C×h×w
    places: Tensor  # N×2×h×w: where in the frame each pixel was
    groups: Tensor  # N: from 0, the class if there are few, and otherwise 0
    shares: Tensor  # of the groups among all images

    @classmethod
    def of(cls, images: Images, least: int, zoom: float, seed: int) -> "Patches":
        """Cut random patches: a small image is one patch, and a large one gives several if there are under `least`."""
        sample = images.shuffled("patches", seed)
        few = sample.by_class and len(sample.labels.unique()) <= min(MOST_CLASSES, len(sample) // CLASS_PATCHES)
        counts = sample.labels.unique(return_counts=True)[1] if few else torch.ones(1)
        if few:  # a rare class is measured as well as a common one
            sample = sample[rank_in_group(sample.labels).argsort(stable=True)]
        sample = sample.take_windows(least)
        groups = sample.labels.unique(return_inverse=True)[1] if few else torch.zeros(len(sample), dtype=torch.long)
        cuts = []
        for batch in sample.batches(16, CPU, seed):
            frame = positions(*batch.shape[2:])
            each = min(math.ceil(least / len(sample)), math.ceil(frame[0].numel() / PATCH**2))
            framed = (torch.cat([image, frame]) for image in zoomed(batch, zoom))
            cuts += [cropped(image, PATCH).clone() for image in framed for _ in range(each)]
        both = torch.stack(cuts)
        return cls(
            both[:, :-2], both[:, -2:], groups.repeat_interleave(len(both) // len(groups)), counts / counts.sum()
        )

    def __getitem__(self, which: Tensor) -> "Patches":
        return Patches(self.pixels[which], self.places[which], self.groups[which], self.shares)

    def traits(self, camera: Camera, through: bool = True) -> Tensor:
        """Return the patches' `camera_traits`, after the camera if `through`, and otherwise as they are."""
        parts = []
        for pixels, places in zip(self.pixels.split(64), self.places.split(64), strict=True):
            shown = camera(pixels, places=places) if through else pixels
            parts.append(camera_traits((shown - camera.black) / (camera.white - camera.black), places))
        return torch.cat(parts)


@dataclass(frozen=True)
class CameraFit:
    camera: Camera
    before: float  # the distance of the source's traits from the site's, in deviations over images
    after: float  # the same through the camera
    patches: Patches  # of the source
    mix: Tensor  # the shares of its groups that fit the site best
    zoom: float  # how much larger things look at the site
    enlargement: float  # of the source, before it goes through the camera


class Target:
    """The site's traits, with a distance to them that discounts the differences between the source's classes."""

    def __init__(self, site: Tensor, source: Tensor, patches: Patches) -> None:
        groups = patches.groups
        self._site = site
        self._groups = groups
        self._usual = patches.shares
        centres = group_means(source, groups)
        within = (_covariance(source - centres[groups]) + _covariance(site)) / 2
        within += torch.diag(RIDGE * within.diagonal() + LEAST_SPREAD**2)
        self._by_mix = _whitening(within)
        self._by_camera = _whitening(within + DISCOUNT * _covariance(centres))

    def mix(self, source: Tensor) -> Tensor:
        """The shares π that minimise ‖Σ π_k m_k − the site's mean‖² + λ‖π − the source's‖², kept away from zero."""
        count = len(self._usual)
        offsets = ((group_means(source, self._groups) - self._site.mean(0)) @ self._by_mix).T
        from_usual = torch.eye(count) - self._usual[:, None]  # times π, this is π − the source's

        def solve(pull: float) -> Tensor:
            columns = torch.cat([offsets, math.sqrt(pull) * from_usual])
            return torch.from_numpy(shortest_mix(columns.double().numpy())).float()

        # What no mix explains is a fault of the camera, and makes the mix as much less certain.
        shares = solve(PULL + float((offsets @ solve(PULL)).square().sum()))
        return 0.9 * shares + 0.1 / len(shares)

    def draw(self, shares: Tensor, count: int) -> Tensor:
        return torch.multinomial((shares / self._groups.bincount())[self._groups], count, replacement=True)

    def gap(self, source: Tensor) -> Tensor:
        """The squared distance of the means for each trait, less what sampling explains.

        Without that correction, a small batch would favour any camera that makes all images alike.
        """
        ours, theirs = (traits @ self._by_camera for traits in (source, self._site))
        chance = ours.var(0) / len(ours) + theirs.var(0) / len(theirs)
        return ((ours.mean(0) - theirs.mean(0)).square() - chance).mean()

    def spread_gap(self, source: Tensor) -> Tensor:
        ours, theirs = ((traits.var(0) + LEAST_SPREAD**2).log() / 2 for traits in (source, self._site))
        return (ours - theirs).square().mean()

    def distance(self, source: Tensor) -> float:
        """Return the distance of the `source` traits from the site's, under the class mix that fits best."""
        return math.sqrt(max(0.0, float(self.gap(source[self.draw(self.mix(source), 16 * len(source))]))))


def fit_camera(source: Images, site: Images, seed: int, zoom: float = 1.0, may_zoom: bool = True) -> CameraFit:
    """Fit a camera from source to site, without site labels. `zoom` is kept only if it fits clearly better.

    Even then the camera is the one fitted without zoom, unless things are larger at the site and the source `may_zoom`.
    Zooming out would need pixels beyond the frame.
    """
    plain = _fit(source, site, 1.0, seed)
    if zoom == 1:
        return plain
    scaled = _fit(source, site, zoom, seed)
    if scaled.after >= BETTER * plain.after:
        return plain
    return replace(scaled, before=plain.before) if may_zoom and zoom > 1 else replace(plain, zoom=zoom)


def _fit(source: Images, site: Images, zoom: float, seed: int) -> CameraFit:
    """Fit a camera at one `zoom`, after enlarging whichever of source and site shows things smaller."""
    with seeded(CPU, "camera", seed):
        height, width = source.stored(slice(1)).shape[2:]
        size = min(32, max(12, PIXELS // (min(PATCH, height) * min(PATCH, width))))
        ours = Patches.of(source, POOL * size, max(1.0, zoom), seed)
        theirs = Patches.of(site.without_labels(), POOL * size, max(1.0, 1 / zoom), seed)
        camera = _identity(ours.pixels, theirs.pixels)
        wanted = theirs.traits(camera, through=False)
        _descend(camera, ours, wanted, size)
        camera.requires_grad_(False).eval()
        _prune(camera, ours, wanted)
        parallel.follow_leader(camera.parameters())

        shown = ours.traits(camera)
        target = Target(wanted, shown, ours)
        before = target.distance(ours.traits(camera, through=False))
        return CameraFit(camera, before, target.distance(shown), ours, target.mix(shown), zoom, zoom)


def _descend(camera: Camera, source: Patches, wanted: Tensor, size: int) -> None:
    """Optimise the camera with Adam. Each round first re-estimates the traits, the class mix and the distance."""
    camera.suspect_stuck_pixels()
    optimiser = torch.optim.Adam(camera.parameters(), RATE, betas=(0.7, 0.9), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, ROUNDS * STEPS)
    with progress.bar("Fitting a camera", ROUNDS * STEPS) as advance:
        for turn in range(ROUNDS):
            with torch.no_grad():
                shown = source.traits(camera)
            target = Target(wanted, shown, source)
            shares = target.mix(shown)
            if turn == 0:  # until the camera is roughly right, a wrong class mix could explain its effects
                shares = torch.full_like(shares, 1 / len(shares))
            # What no camera can explain must not drown out the penalty.
            unit = min(1.0, target.distance(shown) ** 2) + TOLERANCE
            for _ in range(STEPS):
                with torch.enable_grad():
                    traits = source[target.draw(shares, size)].traits(camera)
                    misfit = target.gap(traits) + SPREADS * unit * target.spread_gap(traits)
                    optimiser.zero_grad()
                    (misfit / unit + PENALTY * camera.penalty()).backward()
                optimiser.step()
                schedule.step()
                camera.keep_physical()
                advance()


def _prune(camera: Camera, source: Patches, wanted: Tensor) -> None:
    """Zero each group of parameters that the fit hardly needs. Adam moves even those with little effect on traits."""
    shown = source.traits(camera)
    target = Target(wanted, shown, source)
    sample = source[target.draw(target.mix(shown), max(CLASS_PATCHES, len(shown) // 2))]

    def misfit() -> float:
        with seeded(CPU, "the same noise"):
            traits = sample.traits(camera)
        return float(target.gap(traits).clamp(min=0) + SPREADS * TOLERANCE * target.spread_gap(traits))

    allowed = (1 + SLACK) * misfit() + SLACK * TOLERANCE
    for part in camera.parts():
        fitted = [values.clone() for values in part]
        for values in part:
            values.zero_()
        if misfit() > allowed:
            for values, old in zip(part, fitted, strict=True):
                values.copy_(old)


def _identity(source: Tensor, site: Tensor) -> Camera:
    """Return an identity camera for the source's pixel range: 0 to 1, unless the user's loader has normalised it."""
    black = min(0.0, float(source.min()))
    white = max(1.0, float(source.max()))
    low, high = ((float(end) - black) / (white - black) for end in site.aminmax())
    return Camera(source.shape[1], black, white, (min(0.0, low), max(1.0, high)))


def _covariance(rows: Tensor) -> Tensor:
    return rows.T.cov(correction=0)


def _whitening(covariance: Tensor) -> Tensor:
    return torch.linalg.inv(torch.linalg.cholesky(covariance.double())).T.float()
