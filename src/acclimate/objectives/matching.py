"""Activation matching: the site's activations get the moments that the source's profile records."""

import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.backbones.layers import has_statistics, own_tensors
from acclimate.backbones.moments import Moments
from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes
from acclimate.summaries.profile import LayerProfile, Profile

FLOOR = 0.01  # of a layer's mean variance, as some channels are all but constant


def at_output(layer: nn.Module, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the moments at a layer's output. A batch norm's are recorded at its input, before its scales act."""
    if not has_statistics(layer):
        return means, variances
    own = own_tensors(layer)
    slope = own.get("weight", 1.0) * (own["running_var"] + getattr(layer, "eps", 1e-5)).rsqrt()
    return slope * (means - own["running_mean"]) + own.get("bias", 0.0), slope.square() * variances


def moment_gap(moments: Moments, layer: LayerProfile, shares: Tensor) -> Tensor:
    """ActMAD (Mirza et al. 2023) in the source's deviations: mean over channels of |μ − μs| / σs + |ln σ − ln σs|."""
    mean, variance = moments.pooled()
    wanted_mean, wanted_variance = layer.mixed(shares)
    floor = FLOOR * wanted_variance.detach().mean() + 1e-12
    wanted_variance = wanted_variance + floor
    shifted = (mean - wanted_mean).abs() * wanted_variance.detach().rsqrt()
    return (shifted + ((variance + floor) / wanted_variance).log().abs() / 2).mean()


def centre_gap(points: Tensor, members: Tensor, centres: Tensor) -> Tensor:
    """CFA (Kojima et al. 2022): Σ π_k ‖m_k − c_k‖ / √d, with the mean m and the share π of each group's points.

    `points` are N×d, `members` N×G with rows that sum to one, and `centres` G×d.
    """
    offsets = members.T @ points - members.sum(0)[:, None] * centres
    return (offsets.square().mean(1) + 1e-12).sqrt().sum() / len(points)


class Matching(Objective):
    """L = the mean `moment_gap` of the layers' outputs + weight·`centre_gap` of the whitened features.

    The source's moments are taken under a mix of its groups that trains too, at the `objective_rate`, so that a site of
    few classes is not pushed towards all of them. A mix from the predictions would confirm a collapsed network.
    The second term is left out unless the profile's groups are classes.
    """

    def __init__(self, domain: str, profile: Profile, net: nn.Module, *, weight: float = 0.05) -> None:
        super().__init__(domain)
        self.domain = domain
        self.weight = weight
        layers = {}
        for path, layer in profile.layers.items():
            base = copy.deepcopy(net.get_submodule(path)).cpu().requires_grad_(False)
            layers[path] = LayerProfile(*at_output(base, layer.means, layer.variances), layer.scatter)
        self._profile = replace(profile, layers=layers)
        self.mix = nn.Parameter(profile.shares.log() / 2)  # logits, half way from the source's mix to an even one

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        summary, moments = passes.recorded(self.domain)
        profile = self._profile = _on(self._profile, self.mix.device)
        shares = self.mix.softmax(0)
        gaps = [moment_gap(moments[path], layer, shares) for path, layer in profile.layers.items() if path in moments]
        losses = {"moments": torch.stack(gaps).mean()}
        decisions = passes.task.label_free.decisions(summary)
        if decisions is not None and profile.classes is not None:
            members = F.one_hot(decisions.logits[:, profile.classes].argmax(1), len(shares)).float()
            losses["centres"] = self.weight * centre_gap(profile.whitened(decisions.features), members, profile.centres)
        return losses


def _on(profile: Profile, device: torch.device) -> Profile:
    if profile.shares.device == device:
        return profile
    tensors = {name: value.to(device) for name, value in vars(profile).items() if isinstance(value, Tensor)}
    layers = {path: LayerProfile(*(part.to(device) for part in layer)) for path, layer in profile.layers.items()}
    return replace(profile, **tensors, layers=layers)
