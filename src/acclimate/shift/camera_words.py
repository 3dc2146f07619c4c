"""What a fitted camera does, in words."""

import math

import torch

from acclimate.shift.camera_fit import CameraFit

TINTS = (("redder", "more cyan"), ("greener", "more magenta"), ("bluer", "yellower"))
NOISE_WORDS = {
    "noisier": ("grain", "grey grain", "shot"),
    "blotchy": ("blotches", "haze"),
    "banded": ("rows", "columns"),
}


@torch.no_grad()
def differences(fit: CameraFit) -> tuple[str, ...]:
    """Return a phrase for each visible effect of the camera. Each completes "The site's images are…"."""
    camera = fit.camera
    before = (fit.patches.pixels - camera.black) / (camera.white - camera.black)
    after = camera.response(camera.lens(before, fit.patches.places)).clamp(*camera.limits)
    words = [f"about {fit.zoom:.1f} times as large"] if fit.zoom != 1 else []

    def either(change: float, least: float, more: str, less: str) -> None:
        if abs(change) > least:
            words.append(more if change > 0 else less)

    def ratio(new: torch.Tensor, old: torch.Tensor) -> float:
        return math.log((float(new.mean()) + 1e-3) / (float(old.mean()) + 1e-3))

    either(float((after - before).mean()), 0.06, "brighter", "darker")
    blur = float(camera.blur_variances.sum() - camera.sharpening)
    contrast = ratio(*(torch.nn.functional.avg_pool2d(x.mean(1), 4).std((1, 2)) for x in (after, before)))
    either(contrast, 0.3, "higher in contrast", "lower in contrast")
    if before.shape[1] == len(TINTS):
        old, new = (images - images.mean(1, keepdim=True) for images in (before, after))
        cast = (new - old).mean((0, 2, 3))
        either(float(cast[cast.abs().argmax()]), 0.03, *TINTS[int(cast.abs().argmax())])
        either(ratio(new.std((2, 3)), old.std((2, 3))) - contrast, 0.5, "more colourful", "paler")
    either(blur, 0.5, "blurred", "sharper")
    if float(camera.shading.norm()) > 0.7:
        words.append("unevenly lit")
    levels = camera.noise_levels
    words += [word for word, parts in NOISE_WORDS.items() if math.hypot(*(levels[part] for part in parts)) > 0.03]
    if float(camera.stuck_logits.sigmoid().sum()) > 0.015:
        words.append("speckled")
    return tuple(words)
