"""Counts the adapters tried on one set of measuring images, to correct intervals for multiple comparisons."""

import hashlib

from filelock import FileLock

from acclimate.data.images import Images
from acclimate.evaluation.gain import LOW_ALPHA
from acclimate.evaluation.intervals import ALPHA
from acclimate.summaries.duplicates import digests
from acclimate.support.files import cache_folder, write_text

FIRST = 4  # the first images identify a measuring set, as they stay the same when more are labelled


def number_of_try(measuring: Images, adapter: str) -> int:
    """Record an adapter's digest, and return its number, from 1, among those tried on these images."""
    file = cache_folder() / "tries" / hashlib.sha256(digests(measuring[:FIRST]).tobytes()).hexdigest()[:32]
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        tried = file.read_text().split() if file.exists() else []
        if adapter not in tried:
            tried.append(adapter)
            write_text(file, "\n".join(tried))
    return tried.index(adapter) + 1


def alpha_of_try(number: int) -> float:
    """Return the α for the k-th adapter tried, such that the error rates of all lower bounds sum to α.

    The first lower bound errs with probability LOW_ALPHA·α, and the k-th gets 1/(k(k − 1)) of the rest.
    """
    return ALPHA if number == 1 else ALPHA * (1 - LOW_ALPHA) / LOW_ALPHA / (number * (number - 1))
