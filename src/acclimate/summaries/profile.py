"""What the source looks like to the network, group by group. It holds moments, and no image."""

import base64
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import safetensors.torch
import torch
from pydantic import PositiveInt
from safetensors import SafetensorError
from torch import Tensor

from acclimate.backbones.moments import Moments
from acclimate.summaries.gaussian import group_means
from acclimate.support.errors import InputError
from acclimate.support.schema import Schema


class LayerProfile(NamedTuple):
    """One normalisation layer's channels, for each of G groups."""

    means: Tensor  # G×C
    variances: Tensor  # G×C
    scatter: Tensor  # C: the variance, within a group, of one image's mean

    def mixed(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance that the source would have under that mix."""
        return Moments(self.means, self.variances, shares).pooled()


class StoredProfile(Schema):
    """A serialised `Profile`. It is in the file's header, so that the state dict and its fingerprint are unchanged."""

    images: PositiveInt
    groups: PositiveInt
    by_class: bool
    digest: str
    tensors: str  # a safetensors file, in base64


@dataclass(frozen=True)
class Profile:
    """The groups are classes where each has enough images, and otherwise clusters of the features."""

    shares: Tensor  # G: of the source
    counts: Tensor  # G: the images that were measured
    classes: Tensor | None  # G: each group's class, if groups are classes
    layers: dict[str, LayerProfile]
    # (features − centre) @ projection has unit covariance within a group, about that group's row of `centres`.
    centre: Tensor
    projection: Tensor
    centres: Tensor
    object_size: Tensor | None = None  # the task's, if it finds objects

    def whitened(self, features: Tensor) -> Tensor:
        return (features - self.centre) @ self.projection

    def mix_of(self, predictions: Tensor, features: Tensor) -> Tensor:
        """The share of each group among some images."""
        if self.classes is None:
            return (-torch.cdist(self.whitened(features), self.centres).square() / 2).softmax(1).mean(0)
        shares = predictions[:, self.classes].mean(0) + 1e-9
        return shares / shares.sum()

    def distance(self, features: Tensor) -> float:
        """Return the squared Fréchet distance to the source under any mix of its groups: Σ π‖m − c‖² + Σ (√λ − 1)².

        Each image counts for its nearest group, m and π are a group's mean and share, and λ are the eigenvalues of the
        covariance within groups. The second sum is what gives away features that have collapsed onto one centre.
        """
        points = self.whitened(features)
        nearest = torch.cdist(points, self.centres).argmin(1)
        counts = nearest.bincount(minlength=len(self.centres))
        means = group_means(points, nearest, len(self.centres))
        deviations = torch.linalg.svdvals(points - means[nearest]) / len(points) ** 0.5
        return float((means - self.centres).square().sum(1) @ (counts / len(points)) + (deviations - 1).square().sum())

    def stored(self) -> StoredProfile:
        """Serialise the profile. Group moments are stored relative to the whole source's, so that they fit float16."""
        tensors = {name: getattr(self, name) for name in ("shares", "counts", "centre", "projection", "centres")}
        optional = {"classes": self.classes, "object_size": self.object_size}
        tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
        for path, layer in self.layers.items():
            mean, variance = layer.mixed(self.shares)
            variance = variance + 1e-12
            tensors[f"{path}/whole"] = torch.stack([mean, variance, layer.scatter])
            relative = [(layer.means - mean) * variance.rsqrt(), (layer.variances / variance).sqrt()]
            tensors[f"{path}/groups"] = torch.stack(relative).half()
        blob = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        return StoredProfile(
            images=round(float(self.counts.sum())),
            groups=len(self.shares),
            by_class=self.classes is not None,
            digest=hashlib.sha256(blob).hexdigest(),
            tensors=base64.b64encode(blob).decode(),
        )

    @classmethod
    def restored(cls, stored: StoredProfile) -> "Profile":
        try:
            blob = base64.b64decode(stored.tensors)
            if hashlib.sha256(blob).hexdigest() != stored.digest:
                raise ValueError("it does not match its checksum")
            tensors, layers = safetensors.torch.load(blob), {}
            for path in [name.removesuffix("/whole") for name in sorted(tensors) if name.endswith("/whole")]:
                mean, variance, scatter = tensors.pop(f"{path}/whole")
                means, deviations = tensors.pop(f"{path}/groups").float()
                layers[path] = LayerProfile(mean + means * variance.sqrt(), deviations.square() * variance, scatter)
            return cls(classes=tensors.pop("classes", None), layers=layers, **tensors)
        except (ValueError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(f"The model's profile is damaged: {error}. Make it again with `profile`.") from error
