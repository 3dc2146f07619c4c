"""How much larger things look at a site than in the source, from the two power spectra.

Enlarging by z moves detail of frequency z·f to f. Blur of variance v, other contrast and noise change the spectrum too:

    site(f) = exp(−4π²·v·f²) · Σ g_k·source_k(z·f) + n,    with g, n ≥ 0 for the source's classes k

A zoom is proposed only where it fits far better than none. Many scenes look alike at every scale, and so get none.
Haze or a defocus can pass for one here, so `fit_camera` checks the proposal.
"""

import math

import numpy as np
import torch
from torch import Tensor

from acclimate.data.images import CPU, Images
from acclimate.tasks import warps

LEAST_SIDE = 64  # a smaller image has too few frequencies
SAMPLE, MOST_CLASSES = 96, 8
ZOOMS = [2 ** (step / 6) for step in range(-10, 11) if abs(step) > 1]
BLURS = [math.sinh(step / 4) for step in range(-2, 15)]  # variances; a finer sensor gives one below zero
BANDS = 20
LEAST_MISFIT = 0.1  # the root mean square relative error without a zoom, below which none is sought
CLEARLY = 0.6  # the share of that error which a zoom may leave


def estimate_zoom(source: Images, site: Images, seed: int) -> float:
    side, site_side = (min(images.stored(slice(1)).shape[2:]) for images in (source, site))
    if min(side, site_side) < LEAST_SIDE:
        return 1.0
    sample = source.shuffled("zoom", seed).take_windows(SAMPLE)
    ours = _spectra(sample, seed)
    groups = [ours]
    if sample.by_class and len(sample.labels.unique()) <= MOST_CLASSES:
        groups = [ours[sample.labels == label] for label in sample.labels.unique()]
    classes = np.stack([group.mean(0) for group in groups])
    theirs = _spectra(site.shuffled("zoom", seed).take_windows(SAMPLE), seed).mean(0).numpy()
    rings = np.arange(classes.shape[1])
    theirs = np.interp(rings * site_side / side, np.arange(len(theirs)), theirs)  # the same frequencies in pixels

    def misfit(zoom: float) -> float:
        return min(_misfit(classes, theirs, side, zoom, blur) for blur in BLURS)

    plain = misfit(1.0)
    best = min(ZOOMS, key=misfit)
    inside = ZOOMS[0] < best < ZOOMS[-1]
    return best if inside and plain > LEAST_MISFIT and misfit(best) < CLEARLY * plain else 1.0


def _spectra(images: Images, seed: int) -> Tensor:
    """N×R: the logarithm of each image's mean power at 0, 1, 2… cycles over its shorter side."""
    rows = []
    for batch in images.batches(8, CPU, seed):
        grey = batch.mean(1)
        height, width = grey.shape[1:]
        window = torch.hann_window(height)[:, None] * torch.hann_window(width)
        power = torch.fft.rfft2((grey - grey.mean((1, 2), keepdim=True)) * window, norm="ortho").abs().square()
        radii = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
        rings = (min(height, width) * radii).round().long().flatten()
        counts = rings.bincount()
        rows.append(torch.zeros(len(batch), len(counts)).index_add_(1, rings, power.flatten(1)) / counts.clamp(min=1))
    return (torch.cat(rows) + 1e-9).log()


def _misfit(source: np.ndarray, site: np.ndarray, side: int, zoom: float, blur: float) -> float:
    from scipy.optimize import nnls

    # Cycles that both spectra have. The lowest are lighting, and the highest are the resizing's and the file format's.
    cycles = np.geomspace(2 * max(1, 1 / zoom), side / 3 / max(1, zoom), BANDS)
    rings = np.arange(len(site))
    wanted = np.exp(np.interp(cycles, rings, site))
    kept = np.exp(-blur * (2 * math.pi * cycles / side) ** 2)
    terms = [kept * np.exp(np.interp(zoom * cycles, rings, spectrum)) for spectrum in source]
    relative = np.stack([*terms, np.ones(BANDS)], axis=1) / wanted[:, None]
    return float(nnls(relative / relative.max(0), np.ones(BANDS))[1]) / math.sqrt(BANDS)


def zoomed(images: Tensor, zoom: float, generator: torch.Generator | None = None) -> Tensor:
    """A random part of each image, enlarged to the whole. Under `Task.warped`, labels move with it."""
    if zoom == 1:
        return images
    matrix = torch.eye(2, device=images.device).expand(len(images), 2, 2) / zoom
    shift = (1 - 1 / zoom) * (2 * torch.rand(len(images), 2, 1, generator=generator, device=images.device) - 1)
    return warps.resampled(images, matrix, shift, "bilinear")
