"""Testing a classifier's teacher when there are no labels at all, by its agreement with the candidates."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.methods.auto.teaching import trials

LEAST_INFORMATION = 0.15  # as a share of the entropy of the teacher's class mix
OF_BEST_NAMES = 0.4  # the share of the support under the best renaming that the teacher's own names must have
THUMBNAIL = 3, 8, 8


def objection(probabilities: Tensor, candidates: Iterable[Tensor], colours: Tensor) -> str | None:
    """Return why a teacher with these `probabilities` should be rejected, given the `candidates`' logits, or None."""
    if not is_informative(probabilities):
        return trials.UNINFORMATIVE
    classes = probabilities.argmax(1)
    supports = [support(logits, colours) for logits in candidates]
    own = [scores.gather(1, classes[:, None])[:, 0] for scores in supports]
    if not any(map(trials.is_above_chance, own)):
        return trials.BY_CHANCE
    # The images of one class are alike, so the t-test also passes a teacher that mistakes one class for a similar one.
    renamed = max(under_best_names(scores, classes) for scores in supports)
    return trials.OTHER_NAMES if max(float(scores.mean()) for scores in own) < OF_BEST_NAMES * renamed else None


def is_informative(probabilities: Tensor) -> bool:
    """Return whether the mutual information of image and class, H(mean p) − mean H(p), is a fair share of H(mean p)."""
    of_mix = torch.special.entr(probabilities.mean(0)).sum()
    information = of_mix - torch.special.entr(probabilities).sum(1).mean()
    return bool(information > LEAST_INFORMATION * of_mix)


def support(logits: Tensor, colours: Tensor) -> Tensor:
    """N×K log-probabilities, standardised over the images, less their linear regression on the images' `colours`.

    A model that gives most images one class still shows what it knows this way. Colour is taken out since any two
    networks respond to it, even untrained ones, and would agree for that reason alone.
    """
    scores = logits.log_softmax(1)
    standardised = (scores - scores.mean(0)) / scores.std(0, correction=0).clamp(min=1e-6)
    centred = colours - colours.mean(0)
    return standardised - centred @ (torch.linalg.pinv(centred) @ standardised)


def under_best_names(supports: Tensor, classes: Tensor) -> float:
    """Return the mean support if each of the teacher's `classes` took the name that the model supports most."""
    totals = F.one_hot(classes, supports.shape[1]).float().T @ supports
    return float(totals.amax(1).sum()) / len(classes)


def colours_of(images: Images) -> Tensor:
    """The mean and deviation of each image's three colours, as N×6. Inputs that are not images have none."""
    if images.pixels.ndim != 4:
        return torch.empty(len(images), 0)
    thumbnails = torch.cat([F.adaptive_avg_pool3d(batch.float(), THUMBNAIL) for batch in images.batches(64)])
    return torch.cat(torch.std_mean(thumbnails, dim=(2, 3)), dim=1)
