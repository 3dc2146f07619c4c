"""Each image's moments at every normalisation layer."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.backbones.layers import AFFINE, has_statistics, norm_layers, own_tensors
from acclimate.model import Adaptable

BATCH_VALUES = 64 * 3 * 224 * 224
_clock = itertools.count()


class ImageMoments(NamedTuple):
    """Over the positions of each of N images, for each of C channels: both N×C."""

    means: Tensor
    variances: Tensor

    def pooled(self) -> tuple[Tensor, Tensor]:
        mean = self.means.mean(0)
        return mean, self.spreads(mean).mean(0)

    def spreads(self, mean: Tensor) -> Tensor:
        """Each image's mean squared distance from `mean`."""
        return self.variances + (self.means - mean).square()


def measurable_layers(net: nn.Module) -> list[str]:
    """Those whose channels a domain can shift and scale: by their statistics, or by their scales and offsets."""

    def has_affine(layer: nn.Module) -> bool:
        return all(name in own_tensors(layer) and own_tensors(layer)[name].ndim == 1 for name in AFFINE)

    return [path for path, layer in norm_layers(net) if has_statistics(layer) or has_affine(layer)]


def batch_size_for(model: Adaptable) -> int:
    """As many as fit, since a layer is set from the images seen so far before the next layer sees them."""
    return max(16, min(512, BATCH_VALUES // math.prod(model.inputs.shape)))


class Recorder:
    """Collects a layer's moments: of its input if it has statistics, and otherwise of its output.

    `then` is called with all of them so far. It may change the layer, and returns whether it did.
    """

    def __init__(self, view: nn.Module, path: str, then: Callable[[ImageMoments], bool] | None = None) -> None:
        layer, self._then = view.get_submodule(path), then
        self.first_run = math.inf  # when, so that layers can be put in their order
        self._parts: list[ImageMoments] = []
        self._images = 0  # in the current batch; none once it is recorded, as a layer may run twice
        view.register_forward_pre_hook(self._begin)
        if has_statistics(layer):
            layer.register_forward_pre_hook(self._before)
        else:
            layer.register_forward_hook(self._after)

    @property
    def moments(self) -> ImageMoments | None:
        """None for a layer that never runs, or that does not see the images one by one."""
        return ImageMoments(*map(torch.cat, zip(*self._parts, strict=True))) if self._parts else None

    def _also(self, channels_last: Tensor) -> None:
        """For a subclass that keeps more of each batch."""

    def _begin(self, view: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._images = len(args[0])

    def _before(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._record(args[0].movedim(1, -1))

    def _after(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        channels = len(own_tensors(layer)["weight"])
        first = isinstance(layer, nn.GroupNorm) or type(layer).__name__.endswith(("1d", "2d", "3d"))
        first = output.shape[-1] != channels or (first and output.shape[1] == channels)
        return layer.forward(*args) if self._record(output.movedim(1, -1) if first else output) else None

    def _record(self, channels_last: Tensor) -> bool:
        count, self._images = self._images, 0
        self.first_run = min(self.first_run, next(_clock))
        if not count or channels_last[..., 0].numel() % count:
            return False
        with torch.autocast(channels_last.device.type, enabled=False):
            values = channels_last.reshape(count, -1, channels_last.shape[-1]).float()
            means = values.mean(1)
            self._also(channels_last)
            self._parts.append(ImageMoments(means, (values - means[:, None]).square_().mean(1)))
            return self._then is not None and (moments := self.moments) is not None and self._then(moments)


class PixelRecorder(Recorder):
    """Also gathers the moments of each class's positions. `classes` is N×h×w, for the images in their order."""

    def __init__(self, view: nn.Module, path: str, classes: Tensor, count: int) -> None:
        super().__init__(view, path)
        self._classes, self._count, self._done = classes, count, 0
        self._sums = torch.zeros((), dtype=torch.float64)

    def by_class(self, whole: ImageMoments) -> tuple[Tensor, Tensor]:
        """Means and variances, G×C. A class that no position shows, or a layer without positions, gets the whole's."""
        mean, variance = (part.cpu().double().expand(self._count, -1) for part in whole.pooled())
        if self._sums.ndim:
            counts, sums, squares = self._sums.split([1, mean.shape[1], mean.shape[1]], dim=1)
            mean = torch.where(counts > 0, sums / counts, mean)
            variance = torch.where(counts > 0, squares / counts - mean.square(), variance).clamp(min=0)
        return mean.float(), variance.float()

    def _also(self, channels_last: Tensor) -> None:
        if channels_last.ndim != 4 or channels_last.shape[1:3] == (1, 1) or self._done >= len(self._classes):
            return
        classes = self._classes[self._done : self._done + len(channels_last), None].to(channels_last.device).float()
        self._done += len(classes)
        if len(classes) == len(channels_last):
            classes = F.interpolate(classes, channels_last.shape[1:3], mode="nearest-exact").long().flatten()
            members, values = F.one_hot(classes, self._count).T.float(), channels_last.flatten(0, 2).float()
            sums = torch.cat([members.sum(1, keepdim=True), members @ values, members @ values.square()], dim=1)
            self._sums = self._sums + sums.cpu()
