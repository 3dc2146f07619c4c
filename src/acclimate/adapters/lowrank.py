"""The mathematics of residual parameter transfer (Rozantsev et al. 2018), for one layer.

A layer is a matrix Θ of shape C×N: a row for each output, with the bias as the last column. Then

    T = A₁ᵀ Θ A₂ + D        Δ = B₁ σ(T) B₂ᵀ        Θ_target = Θ + Δ

with A₁, B₁ of shape C×l, A₂, B₂ of shape N×r, and D of shape l×r.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-4  # rows and columns of T with a smaller norm are pruned
STRONGEST = 0.5  # σ(T) of the strongest direction, where tanh is still nearly linear

Layer = tuple[Tensor, Tensor | None]  # a weight and its bias


def as_matrix(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.flatten(1) if bias is None else torch.cat([weight.flatten(1), bias[:, None]], dim=1)


class Memo:
    """A cache that is on only while `active`. It saves recomputing T, which is most of a transform's cost."""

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
            # here. So the tensors saved while computing it are kept out of that count.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                results[key] = compute()
        return results[key]


@dataclass(frozen=True)
class Transform:
    """One layer's low-rank factors. Pruning masks σ(T) with `rows` and `columns`, so optimisers and DDP stay valid."""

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
        """Return T, without concatenating the weight and bias into Θ, which may be very large."""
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
        """Return ‖Δ‖²_F = ⟨B₁ᵀB₁ σ(T), σ(T) B₂ᵀB₂⟩, without building Δ."""
        inner = self.inner(weight, bias)
        return ((self.b1.T @ self.b1 @ inner) * (inner @ (self.b2.T @ self.b2))).sum()


def stream_loss(energy: Tensor) -> Tensor:
    """L_ω − ln L_ω, for L_ω = Σ_layers ‖Δ‖²_F. It keeps the streams close but apart: its minimum is at L_ω = 1."""
    return energy - torch.log(energy + 1e-8)


def directions(b1: Tensor, inner: Tensor, b2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The singular value decomposition Δ = U diag(s) Vᵀ, as C×k, k and N×k, without building Δ."""
    if inner.is_mps:  # Apple's GPUs have no such decompositions
        u, sizes, v = directions(b1.cpu(), inner.cpu(), b2.cpu())
        return u.to(inner.device), sizes.to(inner.device), v.to(inner.device)
    q1, r1 = torch.linalg.qr(b1)
    q2, r2 = torch.linalg.qr(b2)
    left, sizes, right = torch.linalg.svd(r1 @ inner @ r2.T, full_matrices=False)
    u, v = q1 @ left, q2 @ right.T
    # A pair's sign is free. It follows the columns that the pair replaces, so that Adam's momentum stays valid.
    agreement = (u * b1[:, : len(sizes)]).sum(0) + (v * b2[:, : len(sizes)]).sum(0)
    sign = torch.where(agreement < 0, -1, 1)
    return u * sign, sizes, v * sign


def diagonalise(layers: Sequence[tuple[Transform, Layer]]) -> None:
    """Refactor each Δ in place, keeping its value: singular vectors in B₁ and B₂, singular values in σ(T).

    The paper has no such step. Without it, B's columns may repeat one direction, and the penalty is lowest when
    they all do, so T keeps far more rows and columns than Δ has rank. All layers share a scale, to be comparable.
    """
    found = []
    for t, theta in layers:
        found.append(directions(t.b1[:, t.rows], t.inner(*theta)[t.rows][:, t.columns], t.b2[:, t.columns]))
    unit = max(1e-12, *(float(sizes[0]) for _, sizes, _ in found)) / STRONGEST
    for (t, theta), (u, sizes, v) in zip(layers, found, strict=True):
        i, j = (mask.nonzero()[: len(sizes), 0] for mask in (t.rows, t.columns))
        for a, b, columns, vectors in ((t.a1, t.b1, i, u), (t.a2, t.b2, j, v)):
            before = b[:, columns].norm()
            b[:, columns] = vectors * unit**0.5
            # A shrinks as B grows. Otherwise a step of Θ would move Δ many times as far, and joint training diverges.
            a[:, columns] *= before / b[:, columns].norm()
        core = torch.zeros_like(t.d)
        core[i, j] = (sizes / unit).atanh() if t.activation is torch.tanh else sizes / unit
        t.d.add_(core - t.core(*theta))


def shrink(core: Tensor, column_threshold: float, row_threshold: float) -> Tensor:
    """The proximal step of the group sparsity penalty: v ← max(0, 1 − τ/‖v‖)·v for each column, then each row."""
    for axis, threshold in ((0, column_threshold), (1, row_threshold)):
        core = core * (1 - threshold / core.norm(dim=axis, keepdim=True).clamp(min=1e-30)).clamp(min=0)
    return core


def survivors(core: Tensor) -> tuple[Tensor, Tensor]:
    """Return masks of the rows and columns of T that are kept. If either is empty, both are: the layer is shared."""
    rows, columns = core.norm(dim=1) >= EPSILON, core.norm(dim=0) >= EPSILON
    return rows & columns.any(), columns & rows.any()


def refit(theta: Tensor, a1: Tensor, a2: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """Return A₁ and A₂ refitted to `goal` E = T* − D, by Eq. 3 and 4 of the paper's supplement.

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
