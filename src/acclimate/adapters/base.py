"""What every kind of adapter provides."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from acclimate.errors import InputError, listing


class Adapter(nn.Module):
    """The tensors that one domain owns. An instance serves one domain of one model."""

    kind: ClassVar[str]

    def build(self, net: nn.Module) -> None:
        """Allocate tensors such that the adapted network starts out equal to `net`."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, keyed by the base network's names for the tensors that they replace."""
        raise NotImplementedError

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Load in place, so that existing views follow."""
        mine = self.tensors()
        wrong = sorted(mine.keys() ^ saved.keys()) or [k for k in mine if mine[k].shape != saved[k].shape]
        if wrong:
            raise InputError(f"its tensors do not fit the network: {listing(wrong, most=3)}")
        for name, tensor in mine.items():
            tensor.copy_(saved[name])
