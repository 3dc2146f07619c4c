from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes
from acclimate.support import SOURCE


def covariance(features: Tensor) -> Tensor:
    """Return the unbiased D×D covariance of N×D features. `torch.cov` would make the host wait for a GPU."""
    centred = features - features.mean(0)
    return centred.T @ centred / (len(features) - 1)


class Coral(Objective):
    """Deep CORAL (Sun and Saenko 2016): L = weight·‖C_s − C_t‖²_F / (4d²), over covariances of d features.

    That is tiny for wide or small features, so a good weight depends on the network. With `relative`, the
    divisor is ‖C_s‖²_F instead, and one weight suits any. It is not detached, or the features would
    shrink to nothing to lower the loss.
    """

    def __init__(self, target: str, *, weight: float = 1.0, relative: bool = False) -> None:
        super().__init__(SOURCE, target)
        self.target, self.weight, self.relative = target, weight, relative

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        source, target = (covariance(passes[domain].features) for domain in self.domains)
        divisor = source.square().sum() + 1e-12 if self.relative else 4 * source.numel()
        return {"coral": self.weight * (source - target).square().sum() / divisor}
