"""The mathematics of residual parameter transfer (Rozantsev et al. 2018), for one layer.

A layer is a matrix Θ of shape C×N: a row for each output, with the bias as the last column. Then

    T = A₁ᵀ Θ A₂ + D        Δ = B₁ σ(T) B₂ᵀ        Θ_target = Θ + Δ

with A₁, B₁ of shape C×l, A₂, B₂ of shape N×r, and D of shape l×r.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-4  # rows and columns of T with a smaller norm are pruned


def as_matrix(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.flatten(1) if bias is None else torch.cat([weight.flatten(1), bias[:, None]], dim=1)


class Memo:
    """While `active`, each result is computed once. T reads all of Θ, which is most of a transform's cost."""

    _results: dict[object, Tensor] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        self._results = {}
        try:
            yield
        finally:
            self._results = None

    def get(self, key: object, compute: Callable[[], Tensor]) -> Tensor:
        results = {} if self._results is None else self._results
        if key not in results:
            # Activation checkpointing counts the tensors that a pass saves, and a repeated pass may find the result
            # here. So those that lead to it are kept out of that count.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                results[key] = compute()
        return results[key]


@dataclass(frozen=True)
class Transform:
    """`rows` and `columns` mask σ(T). Shapes never change in training, which keeps optimisers and DDP valid."""

    a1: Tensor
    a2: Tensor
    b1: Tensor
    b2: Tensor
    d: Tensor
    rows: Tensor
    columns: Tensor
    activation: Callable[[Tensor], Tensor] = torch.tanh
    detach: bool = True  # whether Θ is a constant inside T
    memo: Memo = field(default_factory=Memo)

    def core(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """T. Θ is never assembled, as it may be very large."""
        if self.detach:
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        with torch.autocast(weight.device.type, enabled=False):
            return as_matrix(self.a1.T @ weight.flatten(1), None if bias is None else bias @ self.a1) @ self.a2 + self.d

    def inner(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """σ(T), masked."""
        key = id(self.a1), torch.is_grad_enabled()  # a teacher's or a frozen view has factors of its own
        core = self.memo.get(key, lambda: self.core(weight, bias))
        return self.activation(core) * self.rows[:, None] * self.columns

    def weight(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            delta = self.b1 @ self.inner(weight, bias) @ self.b2[: weight[0].numel()].T
        return weight + delta.view(weight.shape)

    def bias(self, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        with torch.autocast(weight.device.type, enabled=False):
            return None if bias is None else bias + self.b1 @ (self.inner(weight, bias) @ self.b2[-1])

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A linear layer's output, without building Δ."""
        narrow = F.linear(inputs, self.b2[: weight.shape[1]].T, None if bias is None else self.b2[-1])
        return F.linear(inputs, weight, bias) + narrow @ self.inner(weight, bias).T @ self.b1.T

    def energy(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """‖Δ‖²_F = ⟨B₁ᵀB₁ σ(T), σ(T) B₂ᵀB₂⟩, at rank size."""
        inner = self.inner(weight, bias)
        return ((self.b1.T @ self.b1 @ inner) * (inner @ (self.b2.T @ self.b2))).sum()


def stream_loss(energy: Tensor) -> Tensor:
    """L_ω − ln L_ω, for L_ω = Σ_layers ‖Δ‖²_F. It keeps the streams close but apart: its minimum is at L_ω = 1."""
    return energy - torch.log(energy + 1e-8)


def shrink(core: Tensor, column_threshold: float, row_threshold: float) -> Tensor:
    """The proximal step of the group sparsity penalty: v ← max(0, 1 − τ/‖v‖)·v for each column, then each row."""
    for axis, threshold in ((0, column_threshold), (1, row_threshold)):
        core = core * (1 - threshold / core.norm(dim=axis, keepdim=True).clamp(min=1e-30)).clamp(min=0)
    return core


def survivors(core: Tensor) -> tuple[Tensor, Tensor]:
    """Which rows and which columns stay. If either side is empty, the layer is simply shared."""
    rows, columns = core.norm(dim=1) >= EPSILON, core.norm(dim=0) >= EPSILON
    return rows & columns.any(), columns & rows.any()


def refit(theta: Tensor, a1: Tensor, a2: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """The supplement's Eq. 3 and 4, for `goal` E = T* − D.

    A₁ minimises ‖A₁ − Â₁‖² + ‖A₁ᵀΘÂ₂ − E‖², then A₂ minimises ‖A₂ − Â₂‖² + ‖A₁ᵀΘA₂ − E‖². By the Woodbury
    identity, only an r×r and an l×l system are solved.
    """

    def step(start: Tensor, design: Tensor, wanted: Tensor) -> Tensor:
        if design.is_mps:  # Apple's GPUs have no doubles
            return step(start.cpu(), design.cpu(), wanted.cpu()).to(start.device)
        design, wanted = design.double(), wanted.double()
        gram = design.T @ design + torch.eye(design.shape[1], device=design.device)
        return start + (design @ torch.linalg.solve(gram, wanted - design.T @ start.double())).to(start.dtype)

    a1 = step(a1, theta @ a2, goal.T)
    return a1, step(a2, (a1.T @ theta).T, goal)
