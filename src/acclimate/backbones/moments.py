"""Means and variances at a normalisation layer. Every estimate of statistics is made of these."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.layers import AFFINE, has_statistics, norm_layers, own_tensors

_clock = itertools.count()


class Moments(NamedTuple):
    """For G groups of positions, such as images or classes: G×C means and variances, and each group's size."""

    means: Tensor
    variances: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        """Compute the moments of values G×positions×C."""
        values = values.float()
        means = values.mean(1)
        variances = (values - means[:, None]).square_().mean(1)
        return cls(means, variances, means.new_full((len(values),), values.shape[1]))

    @classmethod
    def joined(cls, parts: Sequence["Moments"]) -> "Moments":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def spreads(self, mean: Tensor) -> Tensor:
        """Each group's mean squared distance from `mean`."""
        return self.variances + (self.means - mean).square()

    def pooled(self) -> tuple[Tensor, Tensor]:
        """Return the overall mean μ = Σ π m and variance Σ π (v + (m − μ)²), where π is each group's share.

        A mean of the variances would miss the last term.
        """
        shares = (self.sizes / self.sizes.sum())[:, None]
        mean = (shares * self.means).sum(0)
        return mean, (shares * self.spreads(mean)).sum(0)

    def merged(self) -> "Moments":
        """Return the moments of all groups pooled into one."""
        mean, variance = self.pooled()
        return Moments(mean[None], variance[None], self.sizes.sum()[None])


def measurable_layers(net: nn.Module) -> list[str]:
    """Return the paths of the normalisation layers that have running statistics, or a per-channel scale and offset."""

    def has_affine(layer: nn.Module) -> bool:
        return all(name in own_tensors(layer) and own_tensors(layer)[name].ndim == 1 for name in AFFINE)

    return [path for path, layer in norm_layers(net) if has_statistics(layer) or has_affine(layer)]


class Recorder:
    """Collects each image's moments at a layer: of its input if it has statistics, and otherwise of its output.

    `count` is the number of images, if they come in several batches. `then` is called with all moments so far. It may
    change the layer, and returns whether it did.
    """

    def __init__(
        self,
        view: nn.Module,
        path: str,
        backbone: Backbone,
        count: int = 0,
        then: Callable[[Moments], bool] | None = None,
    ) -> None:
        self.first_run = math.inf  # when the layer first ran, to sort layers in execution order
        self._batch_axis = backbone.batch_axes.get(path, 0)
        self._then = then
        self._count = count
        self._done = 0
        self._kept: Moments | None = None
        self._images = 0  # in the current batch; none once it is recorded, as a layer may run twice
        view.register_forward_pre_hook(self._begin)
        layer = view.get_submodule(path)
        if has_statistics(layer):
            layer.register_forward_pre_hook(self._before)
        else:
            layer.register_forward_hook(self._after)

    @property
    def moments(self) -> Moments | None:
        """The moments of all images so far, or None if the layer never ran or has no batch axis."""
        return None if self._kept is None else Moments(*(whole[: self._done] for whole in self._kept))

    def clear(self) -> None:
        self._kept = None
        self._done = 0

    def _keep(self, values: Tensor, images: int) -> None:
        """Store each image's moments. `values` have the images first and the channels last."""
        batch = Moments.of(values.reshape(images, -1, values.shape[-1]))
        if self._kept is None:
            # Allocated once: small results kept between large activations fragment the heap, by gigabytes.
            self._kept = Moments(*(part.new_empty(max(self._count, images), *part.shape[1:]) for part in batch))
        for whole, part in zip(self._kept, batch, strict=True):
            whole[self._done : self._done + images] = part
        self._done += images

    def _begin(self, view: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._images = len(args[0])

    def _before(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._record(args[0], channel_axis=1)

    def _after(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        channels = len(own_tensors(layer)["weight"])
        by_class = isinstance(layer, nn.GroupNorm) or type(layer).__name__.endswith(("1d", "2d", "3d"))
        channels_first = output.shape[-1] != channels or (by_class and output.shape[1] == channels)
        changed = self._record(output, channel_axis=1 if channels_first else -1)
        return layer.forward(*args) if changed else None

    def _record(self, values: Tensor, channel_axis: int) -> bool:
        images = self._images
        self._images = 0
        self.first_run = min(self.first_run, next(_clock))
        if not images or self._batch_axis is None or values.shape[self._batch_axis] % images:
            return False
        with torch.autocast(values.device.type, enabled=False):
            self._keep(values.movedim((self._batch_axis, channel_axis), (0, -1)), images)
            return self._then is not None and (moments := self.moments) is not None and self._then(moments)


class PositionRecorder(Recorder):
    """Also gathers the moments of each group's positions. `groups` is N×h×w, for the images in their order."""

    def __init__(self, view: nn.Module, path: str, backbone: Backbone, groups: Tensor) -> None:
        super().__init__(view, path, backbone, len(groups))
        self._groups = groups
        self._group_count = int(groups.max()) + 1
        self._sums = torch.zeros((), dtype=torch.float64)

    def by_group(self, whole: Moments) -> tuple[Tensor, Tensor]:
        """Return G×C means and variances. An empty group, or a layer without positions, gets those of `whole`."""
        mean, variance = (part.cpu().double().expand(self._group_count, -1) for part in whole.pooled())
        if self._sums.ndim:
            counts, sums, squares = self._sums.split([1, mean.shape[1], mean.shape[1]], dim=1)
            mean = torch.where(counts > 0, sums / counts, mean)
            variance = torch.where(counts > 0, squares / counts - mean.square(), variance).clamp(min=0)
        return mean.float(), variance.float()

    def _keep(self, values: Tensor, images: int) -> None:
        groups = self._groups[self._done : self._done + images, None].to(values.device).float()
        super()._keep(values, images)
        if values.ndim != 4 or values.shape[1:3] == (1, 1) or len(groups) != len(values):
            return
        groups = F.interpolate(groups, values.shape[1:3], mode="nearest-exact").long().flatten()
        members = F.one_hot(groups, self._group_count).T.float()
        values = values.flatten(0, 2).float()
        sums = torch.cat([members.sum(1, keepdim=True), members @ values, members @ values.square()], dim=1)
        self._sums = self._sums + sums.cpu()
