"""Residual parameter transfer (Rozantsev et al. 2018). `lowrank` has the equations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from acclimate.adapters import lowrank
from acclimate.adapters.lowrank import Layer, Transform
from acclimate.adapters.sizes import file_bytes, proximal_steps, scheduled
from acclimate.adapters.weighted import CONVOLUTIONS, Computed, Weighted, compute, stored, write
from acclimate.backbones.layers import all_tensors
from acclimate.support.errors import InputError
from acclimate.support.files import parse_size
from acclimate.support.schema import Schema

MAX_RANK = 1024
# The axes of each factor that belong to T's rows and to its columns.
AXES = {"a1": (1, None), "b1": (1, None), "a2": (None, 1), "b2": (None, 1), "d": (0, 1)}
# (λ_s, λ_r). A frozen backbone leaves all the work to the residuals, so nothing may hold them small.
JOINT, ALONE = (1.0, 2.0), (0.0, 0.0)


class Options(Schema):
    rank: int = Field(ge=1, le=MAX_RANK)
    budget: PositiveInt | None
    penalty: NonNegativeFloat | None
    stream: NonNegativeFloat | None
    every: PositiveInt | None
    activation: Literal["tanh", "relu"]
    weights: Literal["layer", "group"]
    detach: bool
    ranks: dict[str, tuple[int, int]] | None


class LowRankLinear(Computed):
    def forward(self, inputs: Tensor) -> Tensor:
        return self.rule.linear(inputs, *stored(self))


class Transfer(Weighted):
    """A low-rank residual on every convolutional and linear layer but the classifier, beside a `Norm`.

    Ranks start at `rank`, or at a layer's entry in `ranks`, and only fall. `penalty` is λ_r for the whole run, whatever
    its length: a strongest direction that training did not restore would end at e^(−λ_r) of its size. It is shared
    among proximal steps that lie `every` steps apart, by default about twenty. `stream` is λ_s. `budget`, in bytes
    or such as "200KB", bounds the saved file.
    """

    kind = "transfer"

    def __init__(
        self,
        *,
        rank: int = 32,
        budget: int | str | None = None,
        penalty: float | None = None,
        stream: float | None = None,
        every: int | None = None,
        activation: Literal["tanh", "relu"] = "tanh",
        weights: Literal["layer", "group"] = "layer",
        detach: bool = True,
        ranks: Mapping[str, Sequence[int]] | None = None,
        affine: bool = True,
        include: Sequence[str] = ("*",),
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(affine, include, exclude)
        sizes = {"rank": rank, "ranks": ranks, "budget": parse_size(budget) if isinstance(budget, str) else budget}
        training = {"penalty": penalty, "stream": stream, "every": every, "weights": weights, "detach": detach}
        self._options = Options.parse({**sizes, **training, "activation": activation}, "Transfer")
        self._joint, self._stream, self._penalty = False, 0.0, 0.0
        self._memo = lowrank.Memo()

    def build(self, net: nn.Module, head: str | None) -> None:
        self._norm.build(net, head)
        o = self._options
        paths = [p for p, layer in net.named_modules() if isinstance(layer, (*CONVOLUTIONS, nn.Linear)) and p != head]
        for path, layer in self._choose(net, paths, "convolutional or hidden linear layer").items():
            weight, bias = stored(layer)
            c, n = len(weight), weight[0].numel() + (bias is not None)
            left, right = (o.ranks or {}).get(path, (o.rank, o.rank))
            if not 0 <= min(left, right) <= max(left, right) <= MAX_RANK:
                raise InputError(f"The ranks of '{path}' must lie between 0 and {MAX_RANK}.")
            mine = nn.Module()
            shapes = {"a1": (c, left), "a2": (n, right), "b1": (c, left), "b2": (n, right), "d": (left, right)}
            for name, shape in shapes.items():
                mine.register_parameter(name, nn.Parameter(weight.new_zeros(shape)))
            for name, size in (("rows", left), ("columns", right)):
                mine.register_buffer(name, torch.full((size,), left * right > 0, device=weight.device))
            self._paths.append(path)
            self._layers.append(mine)
        if o.budget is not None and o.budget < (least := self._bytes({})):
            raise InputError(
                f"A budget of {o.budget:,} bytes is impossible. The smallest is {least:,} bytes "
                f"({math.ceil(least / 1000)}KB), in which every layer is shared."
            )

    @property
    def ranks(self) -> dict[str, list[int]]:
        return {path: [int(t.rows.sum()), int(t.columns.sum())] for path, t in self._transforms()}

    def options(self) -> dict[str, Any]:
        return super().options() | self._options.model_dump(mode="json") | {"ranks": self.ranks}

    def saved(self) -> dict[str, Tensor]:
        tensors = self._norm.tensors()
        for path, transform in self._transforms():
            for name, axes in AXES.items() if transform.rows.any() else ():
                factor = getattr(transform, name).detach()
                for axis, mask in zip(axes, (transform.rows, transform.columns), strict=True):
                    factor = factor if axis is None else factor.index_select(axis, mask.nonzero()[:, 0])
                tensors[self._key(path, name)] = factor
        return tensors

    def bind(self, view: nn.Module, own: Mapping[str, Tensor]) -> None:
        for path, transform in self._transforms(own):
            layer = view.get_submodule(path)
            compute(layer, transform, LowRankLinear if type(layer).forward is nn.Linear.forward else Computed)

    def fold(self, plain: nn.Module) -> None:
        for path, transform in self._transforms():
            write(plain.get_submodule(path), transform)

    @torch.no_grad()
    def start(self, net: nn.Module, joint: bool) -> None:
        """Initialise new factors with T of unit RMS and Σ‖Δ‖² = 1, since the stream loss is singular at Δ = 0."""
        stream, penalty = JOINT if joint else ALONE
        self._joint = joint
        self._stream = stream if self._options.stream is None else self._options.stream
        self._penalty = penalty if self._options.penalty is None else self._options.penalty
        live = self._live(net)
        for _, t, theta in live:
            if not t.b1.any():
                for factor in (t.a1, t.a2, t.b1, t.b2):
                    factor.normal_()
                for factor, scale in zip((t.a1, t.a2), 2 * [t.core(*theta).square().mean()], strict=True):
                    factor.mul_(scale.clamp(min=1e-12) ** -0.25)
                for factor, scale in zip((t.b1, t.b2), 2 * [t.energy(*theta) * len(live)], strict=True):
                    factor.mul_(scale.clamp(min=1.0) ** -0.25)

    def one_step(self) -> AbstractContextManager[None]:
        return self._memo.active()

    def penalties(self, net: nn.Module) -> dict[str, Tensor]:
        if not self._stream:
            return {}
        energies = [t.energy(*self._theta(net, path)) for path, t in self._transforms()]
        energy = torch.stack(energies).sum()
        # With every layer shared there is no logarithm to take.
        return {"stream": self._stream * lowrank.stream_loss(energy) * (energy > 0)}

    @torch.no_grad()
    def after_step(self, net: nn.Module, step: int, steps: int) -> bool:
        o = self._options
        rounds = proximal_steps(steps, o.every)
        proximal = bool(self._penalty) and step in rounds
        if proximal:
            self._proximal_step(net, 1 - math.exp(-self._penalty / len(rounds)))
        share = scheduled(step, steps)
        if o.budget is not None and share is not None:
            full = self._bytes({path: t.d.shape for path, t in self._transforms()})
            self._fit_into(net, o.budget + share * max(0, full - o.budget))
            return True
        return proximal

    def _proximal_step(self, net: nn.Module, share: float) -> None:
        """Shrink every direction of every layer by `share` of the strongest one, and prune those that vanish.

        The paper's threshold is a multiple of the learning rate. That adds up over the steps, against a T whose
        scale is arbitrary, so that the run's length and a layer's size would decide what is pruned.
        """
        live = [(t, theta) for _, t, theta in self._live(net)]
        if not live or not all(t.energy(*theta).isfinite() for t, theta in live):
            return  # the training loop reports a run that has diverged
        lowrank.diagonalise(live)
        cores = [_masked_core(t, theta) for t, theta in live]
        strongest = max(
            float(core.norm(dim=0).max()) / sum(self._weights(t)) for (t, _), core in zip(live, cores, strict=True)
        )
        for (t, theta), core in zip(live, cores, strict=True):
            goal = self._shrunk(t, core, share * strongest)
            i, j = t.rows.clone(), t.columns.clone()
            matrix = lowrank.as_matrix(*theta)
            t.a1[:, i], t.a2[:, j] = lowrank.refit(matrix, t.a1[:, i], t.a2[:, j], (goal - t.d)[i][:, j])
            _prune(t, goal)

    def _fit_into(self, net: nn.Module, size: float) -> None:
        """Find the least penalty whose proximal step fits `size`, and prune what that step would.

        The rest is not shrunk: a penalty that prunes at once would erase most of what it has learnt.
        """
        live = [(path, t, _masked_core(t, theta)) for path, t, theta in self._live(net)]

        def fits(strength: float) -> bool:
            masks = {path: lowrank.survivors(self._shrunk(t, core, strength)) for path, t, core in live}
            return self._bytes({path: [int(mask.sum()) for mask in pair] for path, pair in masks.items()}) <= size

        if self._bytes(self.ranks) <= size:
            return
        low, high = 0.0, max(float(core.norm()) for _, _, core in live)
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (low, middle) if fits(middle) else (middle, high)
        for _, t, core in live:
            _prune(t, self._shrunk(t, core, high))

    def _shrunk(self, t: Transform, core: Tensor, strength: float) -> Tensor:
        return lowrank.shrink(core, *(strength * weight for weight in self._weights(t)))

    def _weights(self, t: Transform) -> tuple[float, float]:
        """The penalty's weights: √N for columns and √C for rows, or else the root of the group's size."""
        if self._options.weights == "layer":
            return math.sqrt(len(t.a2)), math.sqrt(len(t.a1))
        return math.sqrt(int(t.rows.sum())), math.sqrt(int(t.columns.sum()))

    def _bytes(self, ranks: Mapping[str, Sequence[int]]) -> int:
        counts = {name: tensor.numel() for name, tensor in self._norm.tensors().items()}
        for path, t in self._transforms():
            left, right = ranks.get(path, (0, 0))
            if left:
                sizes = 2 * [len(t.a1) * left] + 2 * [len(t.a2) * right] + [left * right]
                counts |= {self._key(path, name): size for name, size in zip(AXES, sizes, strict=True)}
        return file_bytes(counts) + sum(len(path) + 20 for path in self._paths)  # the header lists the ranks

    def _transforms(self, own: Mapping[str, Tensor] | None = None) -> Iterator[tuple[str, Transform]]:
        activation = torch.tanh if self._options.activation == "tanh" else torch.relu
        for path, layer in zip(self._paths, self._layers, strict=True):
            tensors = all_tensors(layer) if own is None else self._of(path, own)
            yield path, Transform(**tensors, activation=activation, detach=self._options.detach, memo=self._memo)

    def _theta(self, net: nn.Module, path: str) -> Layer:
        weight, bias = stored(net.get_submodule(path))
        return (weight, bias) if self._joint else (weight.detach(), None if bias is None else bias.detach())

    def _live(self, net: nn.Module) -> list[tuple[str, Transform, Layer]]:
        return [(path, t, self._theta(net, path)) for path, t in self._transforms() if t.rows.any()]


def _masked_core(t: Transform, theta: Layer) -> Tensor:
    return t.core(*theta) * t.rows[:, None] * t.columns


def _prune(t: Transform, goal: Tensor) -> None:
    """Mask the rows and columns that vanish in `goal`, the proximal step's result. The refit only approximates it."""
    for mask, kept in zip((t.rows, t.columns), lowrank.survivors(goal), strict=True):
        mask.copy_(kept)
