"""The base class of all adapters, and shell patterns that select layers."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from acclimate.adapters.temperature import temperatures
from acclimate.data.preprocessing import Preprocessing
from acclimate.support.errors import InputError, listing


class Adapter(nn.Module):
    """The tensors that one domain owns. An instance serves one domain of one model."""

    kind: ClassVar[str]
    factor_rate: ClassVar[float] = 3e-3  # the default learning rate of its `factors`, unless the backbone is joint

    def build(self, net: nn.Module, head: str | None) -> None:
        """Allocate tensors such that the adapted network starts out equal to `net`, whose last layer is `head`."""
        raise NotImplementedError

    def build_front(self, net: nn.Module, shape: Sequence[int], preprocessing: Preprocessing | None) -> None:
        """Allocate the `front`, if this kind has one, for inputs of this shape and normalisation."""

    def front(self) -> nn.Module | None:
        """The module that the inputs pass through before the network. `fold` cannot merge it into any weight."""
        return None

    def options(self) -> dict[str, Any]:
        """Return the constructor's arguments, as JSON values, that rebuild an adapter with the shapes of `saved`."""
        raise NotImplementedError

    def norm_only(self) -> "Adapter":
        """The part that holds normalisation tensors, as an adapter of its own."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors. Those under the base network's own keys replace its tensors; `bind` places the rest."""
        raise NotImplementedError

    def saved(self) -> dict[str, Tensor]:
        return self.tensors()

    def bind(self, view: nn.Module, own: Mapping[str, Tensor]) -> None:
        """Attach the adapter's additions to a view, using `own`: its `tensors`, or detached or averaged copies."""

    def fold(self, plain: nn.Module) -> None:
        """Write into a copy of the network whatever `bind` would add to it, except the `front`."""

    def scale_temperature(self, head: str, factor: Tensor) -> None:
        """Divide the outputs of the layer `head` by `factor`, on top of any earlier temperature."""
        self.norm_only().scale_temperature(head, factor)

    def factors(self) -> list[nn.Parameter]:
        """The parameters that are not scales or offsets. They have a learning rate of their own."""
        return []

    def scales_and_offsets(self) -> list[nn.Parameter]:
        factors = set(self.factors())
        return [parameter for parameter in self.parameters() if parameter not in factors]

    def start(self, net: nn.Module, joint: bool) -> None:
        """Called before training, under the run's seed. `joint` says that this domain trains `net` too."""

    def one_step(self) -> AbstractContextManager[None]:
        """Return a context for one step's passes and penalties. No tensor changes inside, so results may be cached."""
        return nullcontext()

    def penalties(self, net: nn.Module) -> dict[str, Tensor]:
        """Losses that this kind adds to every step."""
        return {}

    def after_step(self, net: nn.Module, step: int, steps: int) -> bool:
        """Called after each update. Returns whether it changed any tensor."""
        return False

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Load in place, so that existing views follow."""
        for head, value in temperatures(saved).items():
            self.scale_temperature(head, value)
        mine = self.saved()
        wrong = sorted(mine.keys() ^ saved.keys()) or [k for k in mine if mine[k].shape != saved[k].shape]
        if wrong:
            raise InputError(f"its tensors do not fit the network: {listing(wrong, most=3)}")
        live = self.tensors()
        for name, tensor in saved.items():
            live[name].copy_(tensor)


class Patterns:
    """Shell patterns over layer paths, such as "layer4.*"."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self.include, self.exclude = ([p] if isinstance(p, str) else list(p) for p in (include, exclude))

    def choose(self, paths: Iterable[str], what: str) -> list[str]:
        paths = list(paths)
        for pattern in {*self.include, *self.exclude} - {"*"}:
            if not any(fnmatchcase(path, pattern) for path in paths):
                raise InputError(f"'{pattern}' matches no {what}. They are {listing(paths)}.")
        return [
            path
            for path in paths
            if any(fnmatchcase(path, p) for p in self.include) and not any(fnmatchcase(path, p) for p in self.exclude)
        ]
