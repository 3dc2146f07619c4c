"""Refitting the last linear layer on cached features, without running the network again."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.adapters import Adapter, Norm, make_adapter
from acclimate.adapters.temperature import temperatures
from acclimate.backbones.layers import key
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.search import Search
from acclimate.support import parallel

MOST_WEIGHTS = 2**17  # in a head that an adapter may own: half a megabyte
ITERATIONS = 25
PULL = 0.01  # weight of the L2 penalty on the change from the old head


class Head(NamedTuple):
    weight: Tensor  # K×D
    bias: Tensor  # K

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def head_of(search: Search, candidate: Candidate) -> Head | None:
    """The head that the candidate answers with, if that is one linear layer which reads the features."""
    backbone = search.model.backbone
    logits, features = candidate.seen.outputs
    if not backbone.head or backbone.heads != (backbone.head,) or backbone.feature_layer or logits.ndim != 2:
        return None
    layer = search.model.net.get_submodule(backbone.head)
    if not isinstance(layer, nn.Linear) or "weight" not in dict(layer.named_parameters()):
        return None
    own = candidate.adapter.tensors()
    shared = layer.weight, torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias
    tensors = (own.get(key(backbone.head, name), tensor) for name, tensor in zip(Head._fields, shared, strict=True))
    head = Head(*(tensor.detach().float().cpu() for tensor in tensors))
    head = Head(*(tensor / float(temperatures(own).get(backbone.head, 1.0)) for tensor in head))
    if head.weight.shape != (logits.shape[1], features.shape[1]):
        return None
    # Anything between the head and the answer, such as a learnt scale, would make a refitted head wrong.
    gaps = head(features) - logits
    gaps = gaps - gaps.mean(1, keepdim=True) if backbone.activation in ("softmax", "log-softmax") else gaps
    return head if gaps.abs().median() <= 1e-3 * logits.abs().max() else None


def may_own_head(search: Search) -> bool:
    """Return whether the adapter may hold a head: a norm adapter with `head=True`, or a default one if it is small."""
    asked = search.site.adapter
    if not isinstance(asked, Norm) or (head := head_of(search, search.base)) is None:
        return False
    backbone = search.model.backbone
    if backbone.head != backbone.last_linear or search.model.net.get_submodule(backbone.head or "").bias is None:
        return False
    return asked.options().get("head") is True or (
        asked.options() == Norm().options() and head.weight.numel() <= MOST_WEIGHTS
    )


def refitted(head: Head, loss: Callable[[Tensor, Tensor], Tensor], features: Tensor, labels: Tensor) -> Head:
    """Return the head that minimises Σ loss + PULL·‖change‖² on standardised features.

    The penalty keeps the weights of a class without labels near their old values.
    """
    centre = features.mean(0)
    radius = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs = F.pad((features - centre) / radius, (0, 1), value=1.0)
    old = head(features)
    change = torch.zeros(len(head.weight), inputs.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=ITERATIONS, history_size=8, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        total = loss(old + inputs @ change.T, labels) + PULL * change.square().sum() / len(labels)
        total.backward()
        return total

    optimiser.step(objective)
    slope = change.detach()[:, :-1] / radius
    new = Head(head.weight + slope, head.bias + change.detach()[:, -1] - slope @ centre)
    parallel.follow_leader(new)
    return new


def linear_probe(features: Tensor, labels: Tensor, classes: int) -> Head:
    """A logistic regression on M×D features."""
    return refitted(
        Head(torch.zeros(classes, features.shape[1]), torch.zeros(classes)), F.cross_entropy, features, labels
    )


def with_new_head(search: Search, start: Candidate, rows: Tensor, labels: Tensor) -> Candidate:
    """`start`, with its head refitted to the `labels` of the sample's `rows`. Without such a head, `start` itself."""
    if not may_own_head(search) or (old := head_of(search, start)) is None:
        return start
    features = start.seen.outputs.features
    head = refitted(old, search.model.task.loss, features[rows], labels)
    seen = search.with_logits(start, head(features))
    return replace(start, step=Step.HEAD, parent=start, adapter=owning(search, start.adapter, head), seen=seen)


@torch.no_grad()
def owning(search: Search, adapter: Adapter, head: Head) -> Adapter:
    """A copy of a norm adapter that also owns this head."""
    path = search.model.backbone.head or ""
    values = adapter.tensors() | {key(path, "weight"): head.weight, key(path, "bias"): head.bias}
    larger = search.model.built(make_adapter("norm", adapter.options() | {"head": True}))
    for name, tensor in larger.tensors().items():
        tensor.copy_(values[name])
    return larger
