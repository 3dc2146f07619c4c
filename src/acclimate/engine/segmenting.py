"""A domain's masks for whole images, one at a time. No image's logits are held all at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from acclimate.backbones.outputs import check_outputs
from acclimate.data.images import Images
from acclimate.data.preprocessing import to_unit
from acclimate.data.scenes import Scene, Scenes
from acclimate.engine.runtime import Runtime
from acclimate.model import AUTO, Adaptable
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.tasks.segmentation import confusion_of, overlaps


class Segmented(NamedTuple):
    domain: str
    classes: Tensor  # H×W uint8
    confidence: float  # the mean over its pixels


class Tally(NamedTuple):
    overlaps: Tensor  # N×3×K, for each image
    confusion: Tensor  # K×K, over all


@torch.no_grad()
def segment(model: Adaptable, image: Tensor, domain: str, runtime: Runtime) -> Segmented:
    """`image` is C×H×W, and `model` on the runtime's device."""
    if domain == AUTO:
        (domain,) = model.names_for(to_unit(model.window_of(image[None])), AUTO)
    classes, confidence = torch.empty(image.shape[1:], dtype=torch.uint8), 0.0
    with torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.bf16):
        for rows, columns, outputs in model.pieces(image[None], [domain]):
            probabilities, answers = model.task.predict(check_outputs(outputs, [domain]))[0].max(0)
            classes[rows, columns], confidence = answers.cpu(), confidence + float(probabilities.sum())
    return Segmented(domain, classes, confidence / classes.numel())


def segmented(
    model: Adaptable, domain: str | Sequence[str], images: Images, runtime: Runtime, seed: int
) -> Iterator[tuple[Scene, Segmented]]:
    names = [domain] * len(images) if isinstance(domain, str) else domain
    if len(names) != len(images):
        raise InputError(f"Got {len(names)} domain names for {len(images)} images.")
    model = model.on(runtime.device)
    with progress.bar("Segmenting", len(images)) as advance:
        for scene, name in zip(cast(Scenes, images).wholes(seed), names, strict=True):
            yield scene, segment(model, scene.image, name, runtime)
            advance()


def tally(model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int) -> Tally:
    """Over every pixel of images that have masks."""
    count = len(model.classes)
    result = Tally(torch.zeros(len(images), 3, count, dtype=torch.long), torch.zeros(count, count, dtype=torch.long))
    for position, (scene, found) in enumerate(segmented(model, domain, images, runtime, seed)):
        assert scene.mask is not None
        confusion = confusion_of(found.classes, scene.mask, count)
        result.overlaps[position] = overlaps(confusion)
        result.confusion.add_(confusion)
    return result
