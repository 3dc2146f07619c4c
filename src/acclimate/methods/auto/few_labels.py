"""With a few labels among many images: cheap candidates, chosen by cross-validation and fitted again on all labels."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from acclimate.adapters import Adapter, Norm, make_adapter
from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.engine.checks import unreachable_layers
from acclimate.engine.loop import fit
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.verdict import weigh
from acclimate.methods.auto.search import Candidate, Search
from acclimate.methods.budget import MIN_STEPS, SCENES, learning_rate_for
from acclimate.methods.folds import MIN_FOR_FOLDS, cross_validated
from acclimate.methods.site import Fitted
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Supervised
from acclimate.shift.alignment import adjustable_layers, under_mix, with_own_statistics
from acclimate.support import SOURCE

STEPS, STEPS_LARGE = 80, 30  # of tuning
RATE, MAX_RATE = 0.1, 0.3  # shares of the usual rate: the best for 10 labels, and for 100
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
    ways = [first._replace(credit=0.0), *_ways_on(search, start, first.estimate)]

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


def _ways_on(search: Search, start: Candidate, plain: Observation) -> Iterator[Way]:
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
        by_batch = model.task.spatial or not model.inputs.large
        rewritten = with_own_statistics(model, adapter, search.sample, site.runtime) if by_batch else None

        def tuned(images: Images, share: float = 1.0) -> Fitted:
            return _tuned(search, rewritten or adapter, images, "stored" if rewritten is None else "batch", share)

        # Half of the labels and steps understate what tuning will do, and so few labels choose badly: it stands
        # unless another way leads by more than chance would give.
        estimate = cross_validated(
            model.task, labelled, 2, lambda train, test: site.observe(tuned(train, 0.5).domain, test).outputs
        )
        errors = [float(model.task.errors(seen.outputs.logits, labelled.labels).sum()) for seen in (estimate, plain)]
        faultless = start.trained is not None and not errors[1]
        credit = -1.0 if faultless else 1 + 2 * math.sqrt(min(errors))
        yield Way(f"{start.name}, then labels", estimate, lambda: tuned(labelled), credit)


def _by_labelled_mix(search: Search, labelled: Images) -> list[Candidate]:
    """All layers' statistics, under the mix that the labels show if there is a profile to apply it to."""
    profile, start = search.profile, search.unchanged.adapter
    if search.shifted is False or not (layers := adjustable_layers(search.model, start)):
        return []
    if profile is None or profile.classes is None or search.model.task.spatial:
        known = [c for c in search.tried if c.name.endswith("all layers") or c.name.endswith("source's mix")]
        return known or [search.aligned("statistics of all layers", start, search.reference(), layers)]
    counts = F.one_hot(labelled.labels, len(search.model.classes)).sum(0)[profile.classes] + profile.shares
    return [
        search.aligned("statistics under the labelled mix", start, under_mix(profile, counts / counts.sum()), layers)
    ]


def _tuned(search: Search, start: Adapter, images: Images, statistics: str, share: float) -> Fitted:
    """Batch statistics let a few labels move much further than stored ones, but need small inputs' larger batches."""
    model, large = search.model, search.model.inputs.large
    steps, size = (STEPS_LARGE, 16) if large else (STEPS, 32)
    rate = min(MAX_RATE, RATE * math.sqrt(max(1, len(images) / 10)))
    if model.task.spatial:  # a mask holds thousands of labels
        steps, size, rate = MIN_STEPS, SCENES, 1.0
    usual: dict[str, Any] = {"steps": round(share * steps), "batch_size": size, "statistics": statistics}
    usual["adapter_rate"] = learning_rate_for(start, rate)
    augment = model.inputs.perturb if large and model.task.categorical else None  # another task's label may move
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
