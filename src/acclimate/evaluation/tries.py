"""A count of the adapters that were tried against one measuring part, since the best of many would flatter itself."""

import hashlib

from filelock import FileLock

from acclimate.data.images import Images
from acclimate.evaluation.gain import LOW_ALPHA
from acclimate.evaluation.intervals import ALPHA
from acclimate.summaries.memory import digests
from acclimate.support.files import cache_folder, write_text

FIRST = 4  # images of a measuring part, which stay its first when more are labelled


def number_of_try(measuring: Images, adapter: str) -> int:
    """Record an adapter's digest, and return its number among those that have met these images, from 1."""
    file = cache_folder() / "tries" / hashlib.sha256(digests(measuring[:FIRST]).tobytes()).hexdigest()[:32]
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        tried = file.read_text().split() if file.exists() else []
        if adapter not in tried:
            tried.append(adapter)
            write_text(file, "\n".join(tried))
    return tried.index(adapter) + 1


def alpha_of_try(number: int) -> float:
    """The first lower end errs with the chance LOW_ALPHA·α. The k-th gets 1/(k(k − 1)) of the rest, so all sum to α."""
    return ALPHA if number == 1 else ALPHA * (1 - LOW_ALPHA) / LOW_ALPHA / (number * (number - 1))
