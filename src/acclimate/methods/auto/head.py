"""A new last layer. Its inputs are kept from one pass, so it is fitted and scored without running the network."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.adapters import Adapter, Norm
from acclimate.backbones.outputs import Outputs
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto.candidate import Candidate, Kind
from acclimate.methods.auto.search import Search
from acclimate.tasks import Task

MOST_VALUES = 2**17  # in a head that an adapter may own: half a megabyte
ITERATIONS = 25
PULL = 0.01  # towards the old head


class Head(NamedTuple):
    weight: Tensor  # K×D
    bias: Tensor  # K

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def head_of(search: Search) -> Head | None:
    """The network's, if it is one linear layer that reads the features."""
    backbone = search.model.backbone
    if not backbone.head or backbone.heads != (backbone.head,) or backbone.feature_layer or search.sample.windowed:
        return None
    layer = search.model.net.get_submodule(backbone.head)
    if not isinstance(layer, nn.Linear) or "weight" not in dict(layer.named_parameters()) or layer.bias is None:
        return None
    head = Head(layer.weight.detach().float().cpu(), layer.bias.detach().float().cpu())
    logits, features = search.base.seen.outputs
    if head.weight.shape != (logits.shape[1], features.shape[1]):
        return None
    # Anything between the head and the answer, such as a temperature, would make a refitted head wrong.
    gaps = head(features) - logits
    gaps = gaps - gaps.mean(1, keepdim=True) if backbone.activation in ("softmax", "log-softmax") else gaps
    return head if gaps.abs().median() <= 1e-3 * logits.abs().max() else None


def may_own(search: Search, values: int) -> bool:
    """Whether the adapter may hold so many of the head's values. Not if the user has narrowed it."""
    assert search.base.adapter is not None
    asked = search.base.adapter.options()
    return asked.get("head") is True or (asked == Norm().options() and values <= MOST_VALUES)


def refitted(head: Head, task: Task, features: Tensor, labels: Tensor) -> Head:
    """Minimises Σ loss + PULL·‖change‖² on standardised features, so a class without a label keeps its weights."""
    centre = features.mean(0)
    radius = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs = F.pad((features - centre) / radius, (0, 1), value=1.0)
    old = head(features)
    change = torch.zeros(len(head.weight), inputs.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=ITERATIONS, history_size=8, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        loss = task.loss(old + inputs @ change.T, labels) + PULL * change.square().sum() / len(labels)
        loss.backward()
        return loss

    optimiser.step(objective)
    slope = change.detach()[:, :-1] / radius
    return Head(head.weight + slope, head.bias + change.detach()[:, -1] - slope @ centre)


@torch.no_grad()
def with_head(search: Search, start: Candidate, step: str, kinds: set[Kind], head: Head) -> Candidate:
    """`start`, with another head. It is a probe if the adapter may not own that."""
    features = start.seen.outputs.features
    outputs = Outputs(head(features), features)
    steadiness = search.steadiness(lambda _: head(start.warped), outputs, search.sample)
    seen = replace(Observation.of(search.model.task, outputs, search.sample), steadiness=steadiness)
    adapter = _owning(search, start, head)
    return replace(start, name=start.then(step), adapter=adapter, seen=seen, kinds=start.kinds | kinds)


def _owning(search: Search, start: Candidate, head: Head) -> Adapter | None:
    """The bias alone, where the weights are the network's."""
    assert start.adapter is not None
    path = search.model.backbone.head
    options = start.adapter.options()
    shared = torch.equal(head.weight, search.model.net.get_parameter(f"{path}.weight").float().cpu())
    if not may_own(search, (head.bias if shared else head.weight).numel()):
        return None
    whole = options.get("head") is True or not shared
    options["head"] = whole or "bias"
    adapter = search.model.built(Norm(**options))
    values = start.adapter.tensors() | {f"{path}.weight": head.weight, f"{path}.bias": head.bias}
    for name, tensor in adapter.tensors().items():
        tensor.copy_(values[name])
    return adapter


def own_head(search: Search, start: Candidate) -> Head | None:
    """The head that a candidate answers with."""
    head = head_of(search)
    if head is None or not isinstance(start.adapter, Norm):
        return None
    own = start.adapter.tensors()
    names = (f"{search.model.backbone.head}.{name}" for name in Head._fields)
    return Head(*(own.get(name, shared).detach().float().cpu() for name, shared in zip(names, head, strict=True)))
