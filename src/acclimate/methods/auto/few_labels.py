"""With a few labels among many images: cheap candidates, chosen by cross-validation and fitted again on all labels."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from acclimate.adapters import Adapter, Norm, make_adapter
from acclimate.core import SOURCE
from acclimate.core.outputs import Outputs
from acclimate.data.images import Images
from acclimate.engine.alignment import adjustable_layers, under_mix
from acclimate.engine.checks import unreachable_layers
from acclimate.engine.loop import fit
from acclimate.evidence.observation import Observation
from acclimate.evidence.verdict import weigh
from acclimate.methods.auto.search import Candidate, Search
from acclimate.methods.budget import learning_rate_for
from acclimate.methods.folds import MIN_FOR_FOLDS, cross_validated
from acclimate.methods.site import Fitted
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Supervised

STEPS, STEPS_LARGE, RATE = 60, 30, 0.1  # of tuning; the rate is a share of the usual one
HEAD_STEPS, HEAD_RATE = 60, 0.03  # the rate is a share of the head's mean weight
MAX_HEAD = 32_768  # values, so that the adapter stays small


class Way(NamedTuple):
    """A way on from the start: how it does on labels that it has not seen, and how to fit it on all of them."""

    name: str
    estimate: Observation
    make: Callable[[], Fitted]
    credit: float = 0.0  # in labels


def improved(search: Search, label_free: Candidate) -> Fitted:
    site, labelled = search.site, search.site.checked
    starts = {start.name: start for start in (label_free, *_by_labelled_mix(search, labelled), search.unchanged)}
    # The label-free choice rests on many more images, so the labels must overrule it by more than one of theirs.
    plain = [_as_it_is(search, start, credit=1.5 * (start is label_free)) for start in starts.values()]
    first = _best(search, plain)
    start = starts[first.name]
    ways = [first._replace(credit=0.0), *_ways_on(search, start)]

    way = _best(search, ways)
    made = way.make()
    assert made.domain.adapter is not None
    trained = made if made.history else start.trained
    fitted = search.fitted(replace(start, name=way.name, adapter=made.domain.adapter, trained=trained))
    verdicts = {other.name: weigh(site.before, other.estimate, labelled, False)[0] for other in (*plain, *ways)}
    candidates = fitted.candidates | verdicts
    return replace(fitted, candidates=candidates, seen=way.estimate, cross_validated=True, independent=False)


def _best(search: Search, ways: list[Way]) -> Way:
    """The fewest errors, and among equals the lowest loss."""
    task, labels = search.model.task, search.site.checked.labels

    def badness(way: Way) -> tuple[float, float]:
        logits, credit = way.estimate.outputs.logits, way.credit if task.categorical else 0.0
        return float(task.errors(logits, labels).sum()) - credit, float(task.loss(logits, labels))

    return min(ways, key=badness)


def _as_it_is(search: Search, start: Candidate, credit: float) -> Way:
    site, domain = search.site, Domain(start.adapter)
    seen = site.before if start is search.unchanged else site.observe(domain)
    return Way(start.name, seen, lambda: Fitted(domain), credit)


def _ways_on(search: Search, start: Candidate) -> Iterator[Way]:
    site, model, labelled = search.site, search.model, search.site.checked
    if len(labelled) < MIN_FOR_FOLDS:
        return
    if _has_small_head(model, start.adapter):
        features = _head_inputs(search, start.adapter, labelled)

        def by_head(train: Images, test: Images) -> Outputs:
            inputs = test.pixels[test.rows]
            return Outputs(_head(search, train)(inputs).detach(), inputs)

        def with_head() -> Fitted:
            return Fitted(Domain(_with_head(model, start.adapter, _head(search, features))))

        yield Way(f"{start.name}, then a new head", cross_validated(model.task, features, 4, by_head), with_head)

    adapter = search.as_asked(start)
    if site.effort == "full" and list(adapter.parameters()) and not unreachable_layers(model, adapter):

        def by_tuning(train: Images, test: Images) -> Outputs:
            return site.observe(_tuned(search, adapter, train).domain, test).outputs

        # Half of the labels understate what tuning on all will do, so it need only come within one of the best.
        estimate = cross_validated(model.task, labelled, 2, by_tuning)
        yield Way(f"{start.name}, then labels", estimate, lambda: _tuned(search, adapter, labelled), credit=1.0)


def _by_labelled_mix(search: Search, labelled: Images) -> list[Candidate]:
    """All layers' statistics, under the mix that the labels show if there is a profile to apply it to."""
    profile, start = search.profile, search.unchanged.adapter
    if search.shifted is False or not (layers := adjustable_layers(search.model, start)):
        return []
    if profile is None or profile.classes is None:
        known = [c for c in search.tried if c.name.endswith("all layers") or c.name.endswith("source's mix")]
        return known or [search.aligned("statistics of all layers", start, search.reference(), layers)]
    counts = F.one_hot(labelled.labels, len(search.model.classes)).sum(0)[profile.classes] + profile.shares
    return [
        search.aligned("statistics under the labelled mix", start, under_mix(profile, counts / counts.sum()), layers)
    ]


def _tuned(search: Search, start: Adapter, images: Images) -> Fitted:
    model = search.model
    settings = {"steps": STEPS_LARGE if model.inputs.large else STEPS, "batch_size": 16 if model.inputs.large else 32}
    usual = {**settings, "statistics": "stored", "balance": True, "adapter_rate": learning_rate_for(start, RATE)}
    augment = model.inputs.perturb if model.task.categorical and not model.task.spatial else None  # or a label may move
    return search.fit(start, [Supervised(search.site.name, augment=augment)], usual, images)


def _has_small_head(model: Adaptable, adapter: Adapter) -> bool:
    probe = model.probe
    if not isinstance(adapter, Norm) or not probe.head or probe.heads != (probe.last_linear,) or probe.spatial:
        return False
    head = model.net.get_submodule(probe.head)
    plain = type(head) is nn.Linear and {name for name, _ in head.named_parameters()} <= {"weight", "bias"}
    return (
        plain and isinstance(head, nn.Linear) and head.out_features == probe.outputs and head.weight.numel() <= MAX_HEAD
    )


def _head_inputs(search: Search, adapter: Adapter, images: Images) -> Images:
    by_head = copy.copy(search.model)
    by_head.probe = replace(by_head.probe, feature_layer=None)
    features = replace(search.site, model=by_head).observe(Domain(adapter), images).outputs.features
    return replace(images, pixels=features, rows=torch.arange(len(images)), names=images.items, noise=None)


def _head(search: Search, features: Images) -> nn.Module:
    """A copy of the last layer, trained briefly so that it stays near the classes that have no label."""
    head = copy.deepcopy(search.model.net.get_submodule(search.model.probe.head or "")).cpu().requires_grad_()
    alone = Adaptable(head, example=features.pixels, task=search.model.task)
    rate = HEAD_RATE * head.get_parameter("weight").abs().mean().item() or 1e-3
    run: dict[str, Any] = {"steps": HEAD_STEPS, "backbone_rate": rate, "balance": True, "seed": search.site.given.seed}
    fit(alone, {SOURCE: features}, [Supervised(SOURCE)], backbone="source", device="cpu", precision="fp32", **run)
    return head


@torch.no_grad()
def _with_head(model: Adaptable, start: Adapter, head: nn.Module) -> Adapter:
    adapter = model.built(make_adapter("norm", start.options() | {"head": True}))
    values = start.tensors() | {f"{model.probe.head}.{name}": tensor for name, tensor in head.named_parameters()}
    for name, tensor in adapter.tensors().items():
        tensor.copy_(values[name])
    return adapter
