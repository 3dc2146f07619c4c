"""The details that a report shows beside a result. All inference happens here, so that pages need records only."""

import datetime
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from acclimate.backbones.layers import all_tensors
from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.engine.inference import BATCH_SIZE, predictor
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.baseline import Baseline
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.scores import PerClass, per_class
from acclimate.model import Adaptable, formats
from acclimate.support.rows import Stats
from acclimate.tasks import Task
from acclimate.tasks.records import Drawing

CLASSES, LAYERS = 12, 5  # the most that a report shows

Galleries = dict[str, list[tuple[str, Drawing]]]  # named drawings, by the gallery's title


def details_of(
    model: Adaptable, domain: str, images: Images, before: Observation, after: Observation, runtime: Runtime, seed: int
) -> dict[str, Any]:
    """Return what the report of one `adapt` run shows beside its result, by the names that its template uses."""
    task = model.task
    identity = identity_of(model, images) | {"adapter": f"{domain}, digest {model.digest(domain)[:12]}"}
    classes: PerClass = {}
    if before.stats and after.stats:
        classes = per_class(task, before.stats, after.stats, images.labelled())
        cases = informative_cases(task, before.stats, after.stats, images.known.nonzero()[:, 0])
    else:
        images = images.without_labels()
        changes = 1 - task.agreement(before.predictions, after.predictions)
        cases = {"Changed": _largest(changes, task.defaults.drawn).tolist()}
        if before.classifies:
            same = (before.decisions.classes == before.decisions.mix.argmax()).nonzero()[:, 0]
            if len(same) >= len(before) / 2 or not cases["Changed"]:
                cases = {"Same-class": same[: 2 * task.defaults.drawn].tolist(), **cases}
    # Cross-validated outputs are not the final adapter's, so they are shown as they are where they can be.
    known = None if images.windowed else (before.outputs, after.outputs)
    return {
        "identity": identity,
        "per_class": classes,
        "mix": _mix(model, before, after),
        "layers": _layer_changes(model, domain)[:LAYERS],
        "galleries": galleries(Baseline(model), model, domain, images, cases, runtime, seed, known),
    }


def identity_of(model: Adaptable, images: Images) -> dict[str, str]:
    """Return the date and descriptions of the base and the data, so that a report can be matched to its files."""
    net = model.origin.net or model.origin.factory or type(model.net).__name__
    pixels = formats.digest({"pixels": images.sample()})
    labels = f"{int(images.known.sum()):,} labelled" + (f" in {images.label_file}" if images.label_file else "")
    return {
        "date": datetime.date.today().isoformat(),
        "base": f"{net}, {model.task.name}, fingerprint {formats.fingerprint(model.net)[:12]}",
        "data": f"{images.name}: {len(images):,} images, {labels}, digest {pixels[:12]}",
    }


def informative_cases(task: Task, before: Stats, after: Stats, positions: Tensor) -> dict[str, list[int]]:
    """Return the image positions for each gallery: the first few in random order, the worst, broken and fixed."""
    most = task.defaults.drawn
    errors = task.scoring.errors_in(after)
    gains = task.scoring.errors_in(before) - errors
    broken = _largest(-gains, most)
    rows = {
        "Typical": torch.arange(min(most, len(positions))),
        "Worst": _largest(errors.index_fill(0, broken, 0), most),
        "Broken": broken,
        "Fixed": _largest(gains, most),
    }
    return {title: positions[chosen].tolist() for title, chosen in rows.items()}


def galleries(
    baseline: Baseline,
    model: Adaptable,
    domain: str,
    images: Images,
    chosen: Mapping[str, list[int]],
    runtime: Runtime,
    seed: int,
    known: tuple[Outputs, Outputs] | None = None,
) -> Galleries:
    """Draw the images at the `chosen` positions, before and after. They run again unless outputs are `known`."""
    if model.preprocessing is None:
        return {}
    wanted = {position for positions in chosen.values() for position in positions}
    old, new = predictor(baseline.model, baseline.domain, runtime), predictor(model, domain, runtime)
    # Each must get the noise that it was scored with. Unless images are read one by one, that depends on their order.
    read = torch.tensor(sorted(wanted), dtype=torch.long) if images.windowed else torch.arange(len(images))
    batches = images[read].full_images(BATCH_SIZE, runtime.device, seed)
    one_by_one = (entry for batch in batches for entry in zip(*batch, strict=True))
    drawings = {}
    for position, (image, label, has_label) in zip(read.tolist(), one_by_one, strict=True):
        if position in wanted:
            if known:
                results = [side.logits[position] for side in known]
            elif baseline.images is None:
                results = [old(image[None])[0], new(image[None])[0]]
            else:
                own = next(baseline.images[position : position + 1].full_images(1, runtime.device, seed))
                results = [old(own.images)[0], new(image[None])[0]]
            sides = dict(zip(("Before", "After"), results, strict=True))
            truth = label if has_label else None
            drawings[position] = model.task.display.draw(image.cpu().clone(), sides, truth, model.classes)
    items = images.items
    return {title: [(items[position], drawings[position]) for position in chosen[title]] for title in chosen}


def _largest(values: Tensor, most: int) -> Tensor:
    return values.argsort(descending=True, stable=True)[: min(most, int((values > 0).sum()))]


def _mix(model: Adaptable, before: Observation, after: Observation) -> list[tuple[str, float, float]]:
    """Return the commonest classes, each with its share before and after."""
    old, new = (model.task.display.shares(seen.outputs.logits) for seen in (before, after))
    if old is None or new is None:
        return []
    shown = sorted((old + new).argsort(descending=True, stable=True)[:CLASSES].tolist())
    return [(model.classes[k], float(old[k]), float(new[k])) for k in shown]


def _layer_changes(model: Adaptable, domain: str) -> list[tuple[str, float]]:
    """For each layer, ‖new − old‖ / ‖old‖ over its tensors, largest first. Variances count as deviations."""
    shared = all_tensors(model.net)
    layers: dict[str, list[Tensor]] = {}
    for key, new in all_tensors(model.folded(domain)[1]).items():
        if key in shared and new.is_floating_point():
            pair = torch.stack([shared[key].detach().flatten(), new.detach().flatten()])
            layers.setdefault(key.rpartition(".")[0], []).append(pair.sqrt() if key.endswith("_var") else pair)
    joined = {path: torch.cat(pairs, dim=1) for path, pairs in layers.items()}
    changes = [(path, float((new - old).norm() / old.norm().clamp(min=1e-12))) for path, (old, new) in joined.items()]
    return sorted((change for change in changes if change[1] > 0), key=lambda change: -change[1])
