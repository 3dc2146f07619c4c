"""`auto`: candidates from forward passes, then from gradients where those are likely to pay, and a judge of each."""

from dataclasses import replace

from acclimate.data.images import Images
from acclimate.evaluation.verdict import separation_gain, verdict_of
from acclimate.methods.auto import few_labels, statistics, training
from acclimate.methods.auto.search import Search
from acclimate.methods.base import Method
from acclimate.methods.site import Fitted, Site
from acclimate.model import Adaptable, Domain
from acclimate.support.files import discarding_last

CHECKED = 512, 128  # images, for a cheap and for a costly network
NO_SHIFT = "No shift was seen, so this adapter changes nothing. The base will do for this site."
NO_REPAIR = (
    "A shift was seen, but no repair could be shown to be safe, so this adapter changes nothing. Label some of the "
    "images, and adapt with those."
)
NO_SIGHT = "Nothing was shown to help, so this adapter changes nothing. To be sure of the base, label a few images."
NO_PROFILE = (
    "The model has no profile of its source, so a change of appearance cannot be told from a change of class mix. "
    "With one, auto has more repairs to try, and ends early where nothing has shifted: run `profile`, or give --source."
)


@discarding_last()
def auto(site: Site) -> Fitted:
    search = Search(site)
    best = statistics.best(search)
    if site.start is not None:
        earlier = search.aligned("the earlier adapter", site.start, {}, ())
        search.warm = bool(site.images.known.any()) or separation_gain(best.seen, earlier.seen) > 0
        best = earlier if search.warm else best
    # A few labels do more in seconds than training without them does, unless there are thousands of small images.
    spared = site.images.known.any() and (site.model.pretrained or len(site.images) < training.NEIGHBOUR_IMAGES)
    if site.effort == "full" and search.shifted is not False and not spared:
        best = training.improved(search, best)
    if site.images.known.any():
        return few_labels.improved(search, best)

    seen = site.before if best is search.unchanged else site.observe(Domain(best.adapter))
    if verdict_of(site.before, seen)[0] == "hurt":
        best = search.unchanged
        seen = site.before
    notes = [{True: NO_REPAIR, False: NO_SHIFT, None: NO_SIGHT}[search.shifted]] if best is search.unchanged else []
    if best is search.unchanged and not site.adapter.tensors():
        notes = ["The network has no normalisation layers, so this adapter changes nothing. Try --kind transfer."]
    elif search.profile is None:
        notes.append(NO_PROFILE)
    return replace(
        search.fitted(best),
        seen=seen,
        sampled=(search.sample, best.seen.outputs),
        notes=tuple(notes),
        independent=site.held_out,
    )


def split(model: Adaptable, images: Images, seed: int) -> tuple[Images, Images | None]:
    """A quarter is kept for the verdict, if that leaves enough. With labels, cross-validation takes its place."""
    images = images.shuffled("held out", seed)
    least = model.task.defaults.judged_images
    if images.known.any() or len(images) < 2 * least:
        return images, None
    count = min(model.budget.images(*CHECKED), max(least, len(images) // 4))
    return images[count:], images[:count]


AUTO = Method(auto, labels="optional", source="optional", split=split, trains_backbone=False, caution="")
