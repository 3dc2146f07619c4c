"""With a few labels among many images: cheap candidates, chosen by cross-validation and fitted again on all labels."""

import copy
from collections.abc import Callable
from dataclasses import replace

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
from acclimate.methods.folds import cross_validated
from acclimate.methods.site import Fitted
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Supervised

STEPS, STEPS_LARGE, RATE = 60, 30, 0.1  # of tuning; the rate is a share of the usual one
HEAD_STEPS, HEAD_RATE = 60, 0.03  # the rate is a share of the head's mean weight
MAX_HEAD = 32_768  # values, so that the adapter stays small


def improved(search: Search, label_free: Candidate) -> Fitted:
    site, model = search.site, search.model
    labelled = site.checked

    def look(adapter: Adapter, images: Images = labelled) -> Observation:
        return site.observe(Domain(adapter), images)

    def badness(seen: Observation) -> tuple[float, float]:
        logits = seen.outputs.logits
        return float(model.task.errors(logits, labelled.labels).mean()), float(model.task.loss(logits, labelled.labels))

    starts = {c.name: c for c in (label_free, *_by_labelled_mix(search, labelled), search.unchanged)}
    looks = {name: site.before if c is search.unchanged else look(c.adapter) for name, c in starts.items()}
    # The label-free choice rests on many more images, so the labels must overrule it by more than one of theirs.
    lead = {name: 0.0 if name == label_free.name else 1.5 / len(labelled) for name in starts}
    start = starts[min(starts, key=lambda name: badness(looks[name])[0] + lead[name] * model.task.in_points)]

    makers: dict[str, Callable[[], Fitted]] = {start.name: lambda: Fitted(Domain(start.adapter))}
    estimates = {start.name: looks[start.name]}
    adapter = search.as_asked(start)
    if len(labelled) >= 4 and _has_small_head(model, start.adapter):
        name, features = f"{start.name}, then a new head", _head_inputs(search, start.adapter, labelled)
        makers[name] = lambda: Fitted(Domain(_with_head(model, start.adapter, _head(search, features))))

        def held_out(train: Images, test: Images) -> Outputs:
            inputs = test.pixels[test.rows]
            return Outputs(_head(search, train)(inputs).detach(), inputs)

        estimates[name] = cross_validated(model.task, features, 4, held_out)
    if (
        site.effort == "full"
        and len(labelled) >= 4
        and list(adapter.parameters())
        and not unreachable_layers(model, adapter)
    ):
        name = f"{start.name}, then labels"
        makers[name] = lambda: _tuned(search, adapter, labelled)
        estimates[name] = cross_validated(
            model.task,
            labelled,
            2,
            lambda train, test: site.observe(_tuned(search, adapter, train).domain, test).outputs,
        )

    # Half of the labels understate what tuning on all will do, so it needs only to come within one of the best.
    lead = {
        name: -1.0 / len(labelled) if name.endswith("labels") and model.task.in_points else 0.0 for name in estimates
    }
    name = min(estimates, key=lambda name: (badness(estimates[name])[0] + lead[name], badness(estimates[name])[1]))
    made = makers[name]()
    assert made.domain.adapter is not None
    best = replace(start, name=name, adapter=made.domain.adapter, trained=made if made.history else start.trained)
    fitted = search.fitted(best)
    verdicts = {other: weigh(site.before, seen, labelled, False)[0] for other, seen in (looks | estimates).items()}
    return replace(
        fitted, candidates=fitted.candidates | verdicts, seen=estimates[name], cross_validated=True, independent=False
    )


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
    run = {"steps": HEAD_STEPS, "backbone_rate": rate, "balance": True, "seed": search.site.given.seed}
    fit(alone, {SOURCE: features}, [Supervised(SOURCE)], backbone="source", device="cpu", precision="fp32", **run)  # type: ignore[arg-type]
    return head


@torch.no_grad()
def _with_head(model: Adaptable, start: Adapter, head: nn.Module) -> Adapter:
    adapter = model.built(make_adapter("norm", start.options() | {"head": True}))
    values = start.tensors() | {f"{model.probe.head}.{name}": tensor for name, tensor in head.named_parameters()}
    for name, tensor in adapter.tensors().items():
        tensor.copy_(values[name])
    return adapter
