"""An objective is a function of outputs. The training loop owns the optimiser and the backward pass."""

from collections.abc import Sequence

from torch import Tensor, nn

from acclimate.objectives.passes import Passes


class Objective(nn.Module):
    """Subclass this, name the `domains` that you read, and return named scalar losses from `forward`.

    Labels are loaded only for domains that some objective lists in `labelled`.
    """

    def __init__(self, *domains: str, labelled: Sequence[str] = ()) -> None:
        super().__init__()
        self.domains = tuple(dict.fromkeys((*domains, *labelled)))
        self.labelled = tuple(labelled)

    def build(self, features: int, classes: int) -> None:
        """Create any modules that depend on the network's widths. Their parameters are trained too."""

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        raise NotImplementedError
