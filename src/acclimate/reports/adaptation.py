"""The page that `adapt` writes about one run."""

import torch
from torch import Tensor

from acclimate.backbones.layers import all_tensors
from acclimate.data.images import Images
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.adaptation import Adaptation
from acclimate.evaluation.comparison import per_class
from acclimate.evaluation.observation import Observation
from acclimate.model import Adaptable, formats
from acclimate.reports.identity import identity_of
from acclimate.reports.overlays import legend_of, overlays
from acclimate.reports.pages import galleries, write_page
from acclimate.reports.words import figure, gain_in_words, title
from acclimate.support.files import PathLike

CLASSES, LAYERS = 12, 5
WITHOUT_LABELS = {
    "helped": "Measure before shipping: the adapter looks better than the base, but no label has confirmed it.",
    "unsure": "Do not ship yet: without labels, there is no telling whether the adapter is better than the base.",
    "hurt": "Do not ship: the adapter's answers fit the images worse than the base's.",
    "no-change": "Keep the base: the adapter changes next to no answer.",
}


def write_adaptation(
    path: PathLike,
    model: Adaptable,
    result: Adaptation,
    checked: Images,
    before: Observation,
    after: Observation,
    runtime: Runtime,
    seed: int,
) -> None:
    checked = checked if result.after.metrics else checked.without_labels()
    known, sides = checked.known, (before.outputs.logits, after.outputs.logits)
    classes = per_class(model.task, sides[0][known], sides[1][known], checked.labels[known]) if known.any() else {}
    digest, mix = formats.digest(model.adapter(result.domain).saved())[:12], _mix(model, before, after)
    changed = {"Changed": 1 - model.task.agreement(before.predictions, after.predictions)}
    spatial = model.task.spatial
    write_page(
        path,
        "adaptation.html",
        r=result,
        recommendation=_recommendation(model, result),
        identity=identity_of(model, checked) | {"adapter": f"{result.domain}, digest {digest}"},
        scope="cross-validated" if result.cross_validated else "held-out" if result.held_out else "training",
        per_class={model.classes[position]: row for position, row in classes.items()},
        mix=mix,
        widest=max((max(shares) for _, *shares in mix), default=0) or 1,
        layers=_shifts(model, result.domain)[:LAYERS],
        galleries=overlays(model, result.domain, checked, changed, runtime, seed)
        if spatial
        else galleries(model, checked, *sides, seed),
        legend=legend_of(model),
    )


def _recommendation(model: Adaptable, result: Adaptation) -> str:
    if not result.after.metrics:
        return WITHOUT_LABELS[result.verdict or "unsure"]
    if result.evidence and result.evidence.gain is not None and result.evidence.interval:
        gain = gain_in_words(result.evidence.gain, result.evidence.interval, model.task.in_points)
        advice = "Confirm with `compare` on new labels, then ship" if result.verdict == "helped" else "Do not ship yet"
        return f"{advice}: the cross-validated gain is {gain}."
    name = next(iter(result.after.metrics))
    old, new = (figure(name, side.metrics[name]) for side in (result.before, result.after))
    return f"Confirm with `compare` on new labels before shipping: {title(name).lower()} went from {old} to {new}."


def _mix(model: Adaptable, before: Observation, after: Observation) -> list[tuple[str, float, float]]:
    """The share of the images that get each of the commonest classes. A task without classes has none."""
    if model.task.categorical:
        old, new = before.mix, after.mix
    elif model.task.takes_logits:
        old, new = ((seen.predictions > 0.5).float().mean(0) for seen in (before, after))
    else:
        return []
    shown = sorted((old + new).argsort(descending=True, stable=True)[:CLASSES].tolist())
    return [(model.classes[k], float(old[k]), float(new[k])) for k in shown]


def _shifts(model: Adaptable, domain: str) -> list[tuple[str, float]]:
    """For each layer, ‖new − old‖ / ‖old‖ over its tensors, largest first. Variances count as deviations."""
    shared, layers = all_tensors(model.net), dict[str, list[Tensor]]()
    for key, new in all_tensors(model.fold(domain)).items():
        if key in shared and new.is_floating_point():
            pair = torch.stack([shared[key].detach().flatten(), new.detach().flatten()])
            layers.setdefault(key.rpartition(".")[0], []).append(pair.sqrt() if key.endswith("_var") else pair)
    joined = {path: torch.cat(pairs, dim=1) for path, pairs in layers.items()}
    shifts = [(path, float((new - old).norm() / old.norm().clamp(min=1e-12))) for path, (old, new) in joined.items()]
    return sorted((shift for shift in shifts if shift[1] > 0), key=lambda shift: -shift[1])
