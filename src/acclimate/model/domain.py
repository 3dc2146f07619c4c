"""All that a model knows of one domain."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from acclimate.adapters import Adapter, temperature
from acclimate.backbones.views import make_view
from acclimate.model.stamp import Stamp
from acclimate.summaries.appearance import Appearance
from acclimate.summaries.profile import StoredProfile
from acclimate.summaries.signature import Signature


@dataclass(frozen=True, eq=False)
class Domain:
    """A domain's adapter and summaries. It is replaced whole, so no thread sees a half-updated domain."""

    adapter: Adapter | None = None  # the source has none
    training: Mapping[str, Any] = field(default_factory=dict)  # how it was trained, as JSON values
    signature: Signature | None = None  # what its images look like, for routing
    profile: StoredProfile | None = None  # what they look like to the network
    appearance: Appearance | None = None  # what they look like class by class, for drift
    stamp: Stamp | None = None  # none until it is fitted or loaded

    def tensors(self) -> dict[str, Tensor]:
        """Return the adapter's tensors, which replace the network's. The source has none."""
        return {} if self.adapter is None else self.adapter.tensors()

    def view(self, net: nn.Module, own: Mapping[str, Tensor] | None = None, trained: Collection[str] = ()) -> nn.Module:
        """Return a new view of `net` with this domain's adapter. `own` replaces `tensors()`; see `make_view`."""
        own = self.tensors() if own is None else own
        view = make_view(net, own, trained)
        if self.adapter is not None:
            self.adapter.bind(view, own)
            temperature.bind(view, own)
        return view
