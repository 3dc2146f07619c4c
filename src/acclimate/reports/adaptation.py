"""The page that `adapt` writes about one run."""

import base64
import io

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image
from torch import Tensor

from acclimate.core.layers import all_tensors
from acclimate.data.images import CPU, Images
from acclimate.evidence.adaptation import Adaptation
from acclimate.evidence.observation import Observation
from acclimate.model import Adaptable
from acclimate.reports.words import figure, title
from acclimate.support.files import PathLike, write_text

CLASSES, LAYERS, IMAGES = 40, 8, 32


def write_page(
    path: PathLike,
    model: Adaptable,
    result: Adaptation,
    checked: Images,
    before: Observation,
    after: Observation,
    seed: int,
) -> None:
    task, names = model.task, model.classes
    mix = _mix(model, before, after)
    disagreement = 1 - task.agreement(before.plain, after.plain)
    order = disagreement.argsort(descending=True, stable=True)[:IMAGES]
    changed = order[disagreement[order] > 0].tolist() if model.preprocessing else []
    old, new = (task.answers(seen.plain[changed], names) if changed else [] for seen in (before, after))
    pixels = torch.cat(list(checked.batches(64, CPU, seed))) if changed else torch.empty(0)
    items = checked.items
    templates = Environment(loader=PackageLoader("acclimate.reports", ""), autoescape=True, undefined=StrictUndefined)
    templates.filters["percent"] = lambda share: f"{100 * share:.1f} %"
    templates.filters["points"] = lambda share: f"{100 * share:+.1f}"
    templates.globals |= {"title": title, "figure": figure}
    page = templates.get_template("adaptation.html").render(
        r=result,
        mix=mix,
        widest=max((max(shares) for _, *shares in mix), default=0) or 1,
        layers=_shifts(model, result.domain)[:LAYERS],
        changed=[(items[i], *answers, _png(pixels[i])) for i, *answers in zip(changed, old, new, strict=True)],
    )
    write_text(path, page)


def _mix(model: Adaptable, before: Observation, after: Observation) -> list[tuple[str, float, float]]:
    """The share of the images that get each of the commonest classes. A task without classes has none."""
    if model.task.categorical:
        old, new = before.mix, after.mix
    elif model.task.takes_logits:
        old, new = ((seen.plain > 0.5).float().mean(0) for seen in (before, after))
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


def _png(image: Tensor) -> str:
    if image.min() < -0.5 or image.max() > 1.5:  # normalised by the user's loader
        image = (image - image.min()) / (image.max() - image.min())
    picture = Image.fromarray((image.clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0) * 255).round().byte().numpy())
    picture.thumbnail((96, 96))
    picture.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
