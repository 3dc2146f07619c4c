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
from acclimate.evaluation.verdict import verdict_of
from acclimate.methods.auto.search import Candidate, Search
from acclimate.methods.defaults import learning_rate_for
from acclimate.methods.folds import MIN_FOR_FOLDS, cross_validated
from acclimate.methods.site import Fitted
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Supervised
from acclimate.shift.alignment import adjustable_layers, under_mix, with_own_statistics
from acclimate.support import SOURCE

TUNING = {"steps": 80, "batch_size": 32, "statistics": "batch"}
# Batch statistics let a few labels move much further than stored ones, but need larger batches than these.
SHORT_TUNING = {"steps": 30, "batch_size": 16, "statistics": "stored"}
RATE, MAX_RATE = 0.1, 0.3  # shares of the usual rate, for 10 labels and for 100
HEAD_STEPS, HEAD_RATE = 60, 0.03  # the rate is a share of the head's mean weight
MAX_HEAD = 32_768  # values, so that the adapter stays small


class Option(NamedTuple):
    """A way on from the start: how it does on labels that it has not seen, and how to fit it on all of them."""

    name: str
    estimate: Observation
    make: Callable[[], Fitted]
    credit: float = 0.0  # in labels


def improved(search: Search, label_free: Candidate) -> Fitted:
    site = search.site
    labelled = site.checked
    starts = {start.name: start for start in (label_free, *_by_labelled_mix(search, labelled), search.unchanged)}
    # The label-free choice rests on many more images, so the labels must overrule it by more than one of theirs.
    plain = [_as_it_is(search, start, credit=1.5 * (start is label_free)) for start in starts.values()]
    first = _best(search, plain)
    start = starts[first.name]
    options = [first._replace(credit=0.0), *_further(search, start, first.estimate)]

    option = _best(search, options)
    made = option.make()
    assert made.domain.adapter is not None
    trained = made if made.history else start.trained
    fitted = search.fitted(replace(start, name=option.name, adapter=made.domain.adapter, trained=trained))
    verdicts = {
        other.name: verdict_of(site.before, other.estimate, independent=False)[0] for other in (*plain, *options)
    }
    candidates = fitted.candidates | verdicts
    return replace(fitted, candidates=candidates, seen=option.estimate, cross_validated=True, independent=False)


def _best(search: Search, options: list[Option]) -> Option:
    """The fewest errors, and among equals the lowest loss."""
    task = search.model.task
    labels = search.site.checked.labels

    def badness(option: Option) -> tuple[float, float]:
        logits = option.estimate.outputs.logits
        credit = option.credit if option.estimate.decides else 0.0
        return float(task.errors(logits, labels).sum()) - credit, float(task.loss(logits, labels))

    return min(options, key=badness)


def _as_it_is(search: Search, start: Candidate, credit: float) -> Option:
    site = search.site
    domain = Domain(start.adapter)
    seen = site.before if start is search.unchanged else site.observe(domain)
    return Option(start.name, seen, lambda: Fitted(domain), credit)


def _further(search: Search, start: Candidate, plain: Observation) -> Iterator[Option]:
    site = search.site
    model = search.model
    labelled = site.checked
    if len(labelled) < MIN_FOR_FOLDS:
        return
    if _has_small_head(model, start.adapter):
        features = _head_inputs(search, start.adapter, labelled)

        def by_head(train: Images, test: Images) -> Observation:
            inputs = test.pixels[test.rows]
            return Observation.of(model.task, Outputs(_head(search, train)(inputs).detach(), inputs), test)

        def with_head() -> Fitted:
            return Fitted(Domain(_with_head(model, start.adapter, _head(search, features))))

        yield Option(f"{start.name}, then a new head", cross_validated(features, 4, by_head), with_head)

    adapter = search.as_asked(start)
    if site.effort == "full" and list(adapter.parameters()) and not unreachable_layers(model, adapter):
        by_batch = _tuning(model, labelled)["statistics"] == "batch"
        rewritten = with_own_statistics(model, adapter, search.sample, site.runtime) if by_batch else None

        def tuned(images: Images, share: float = 1.0) -> Fitted:
            return _tuned(search, rewritten or adapter, images, "stored" if rewritten is None else "batch", share)

        # Half of the labels and steps understate what tuning will do, and so few labels choose badly: it stands
        # unless another option leads by more than chance would give.
        estimate = cross_validated(labelled, 2, lambda train, test: site.observe(tuned(train, 0.5).domain, test))
        errors = [float(model.task.errors(seen.outputs.logits, labelled.labels).sum()) for seen in (estimate, plain)]
        faultless = start.trained is not None and not errors[1]
        credit = -1.0 if faultless else 1 + 2 * math.sqrt(min(errors))
        yield Option(f"{start.name}, then labels", estimate, lambda: tuned(labelled), credit)


def _by_labelled_mix(search: Search, labelled: Images) -> list[Candidate]:
    """All layers' statistics, under the mix that the labels show if there is a profile to apply it to."""
    profile = search.profile
    start = search.unchanged.adapter
    if search.shifted is False or not (layers := adjustable_layers(search.model, start)):
        return []
    if profile is None or profile.classes is None or not labelled.by_class:
        known = [c for c in search.tried if c.name.endswith("all layers") or c.name.endswith("source's mix")]
        return known or [search.aligned("statistics of all layers", start, search.reference(), layers)]
    counts = F.one_hot(labelled.labels, len(search.model.classes)).sum(0)[profile.classes] + profile.shares
    return [
        search.aligned("statistics under the labelled mix", start, under_mix(profile, counts / counts.sum()), layers)
    ]


def _tuning(model: Adaptable, images: Images) -> dict[str, Any]:
    usual = SHORT_TUNING if model.pretrained or model.budget.costly else TUNING
    rate = min(MAX_RATE, RATE * math.sqrt(max(1, len(images) / 10)))
    return {**usual, "rate_share": rate, **model.task.defaults.few_labels}


def _tuned(search: Search, start: Adapter, images: Images, statistics: str, share: float) -> Fitted:
    model = search.model
    usual = _tuning(model, images)
    usual["statistics"] = statistics
    usual["steps"] = round(share * usual["steps"])
    usual["adapter_rate"] = learning_rate_for(start, usual.pop("rate_share"))
    # A warp keeps a class, but may move a label of another kind.
    augment = model.inputs.perturb if model.pretrained and search.site.before.decides else None
    return search.fit(start, [Supervised(search.site.name, augment=augment)], usual, images)


def _has_small_head(model: Adaptable, adapter: Adapter) -> bool:
    backbone = model.backbone
    if not isinstance(adapter, Norm) or not backbone.head or backbone.heads != (backbone.last_linear,) or backbone.maps:
        return False
    head = model.net.get_submodule(backbone.head)
    plain = type(head) is nn.Linear and {name for name, _ in head.named_parameters()} <= {"weight", "bias"}
    return (
        plain
        and isinstance(head, nn.Linear)
        and head.out_features == backbone.width
        and head.weight.numel() <= MAX_HEAD
    )


def _head_inputs(search: Search, adapter: Adapter, images: Images) -> Images:
    by_head = copy.copy(search.model)
    by_head.backbone = replace(by_head.backbone, feature_layer=None)
    features = replace(search.site, model=by_head).observe(Domain(adapter), images).outputs.features
    return images.with_pixels(features)


def _head(search: Search, features: Images) -> nn.Module:
    """A copy of the last layer, trained briefly so that it stays near the classes that have no label."""
    head = copy.deepcopy(search.model.net.get_submodule(search.model.backbone.head or "")).cpu().requires_grad_()
    alone = Adaptable(head, example=features.pixels, task=search.model.task)
    rate = HEAD_RATE * head.get_parameter("weight").abs().mean().item() or 1e-3
    run: dict[str, Any] = {"steps": HEAD_STEPS, "backbone_rate": rate, "balance": True, "seed": search.site.given.seed}
    fit(alone, {SOURCE: features}, [Supervised(SOURCE)], backbone="source", device="cpu", precision="fp32", **run)
    return head


@torch.no_grad()
def _with_head(model: Adaptable, start: Adapter, head: nn.Module) -> Adapter:
    adapter = model.built(make_adapter("norm", start.options() | {"head": True}))
    values = start.tensors() | {f"{model.backbone.head}.{name}": tensor for name, tensor in head.named_parameters()}
    for name, tensor in adapter.tensors().items():
        tensor.copy_(values[name])
    return adapter
