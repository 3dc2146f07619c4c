"""What `auto` tells the user beside its choice."""

from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.search import Search
from acclimate.methods.rehearse import RESIZE
from acclimate.shift.camera_scale import estimate_zoom

NO_SHIFT = "These images look like the source's to the network, so this adapter changes nothing. Keep using the base."
NO_NORMS = "The network has no normalisation layers, so this adapter changes nothing. Try --kind transfer."
NO_EVIDENCE = "Without labels, no candidate was shown to be safe, so this adapter changes nothing."
UNCHANGED = (NO_SHIFT, NO_NORMS, NO_EVIDENCE)
ONE_CLASS = (
    "The base gives {:.0%} of the images the class '{}'. Without labels, a site of one class and a broken network "
    "look alike. --report shows those images."
)
SOURCE_MIX = "If the site has all of the source's classes in roughly similar shares, add --mix source."
TEACHER = (
    "If the photos show everyday things, a teacher can label them: add --teacher hf:google/siglip-base-patch16-224."
)
NO_PROFILE = "Run `profile` on some of the network's training images. auto can then try more candidates."
LOST = "A candidate was rejected because it finds under half as many '{}'. Label some images that have that class."
NO_GRADIENT = "The network's forward uses no_grad or detach, so no normalisation layer could be trained."
MOSTLY = 0.75  # share of the predictions in one class
MUCH_LARGER = 1.5  # ratio of object sizes


def advice(search: Search, best: Candidate) -> list[str]:
    notes = _on_size(search, best)
    if search.site.effort == "full" and search.is_blocked:
        notes.append(NO_GRADIENT)
    if len(search.labelled):
        lost = {number for candidate in search.candidates for number in search.lost_classes(candidate)}
        return notes + [LOST.format(search.model.classes[number]) for number in sorted(lost)]
    if best.step is Step.TEACHER:
        return notes
    if best.step is Step.UNCHANGED:
        notes.insert(0, _why_unchanged(search))
    if _could_use_teacher(search, best):
        notes.append(TEACHER)
    if search.shifted is not False and search.site.mix != "source" and search.classifies:
        notes += [*_on_one_class(search, best), SOURCE_MIX]
    return notes if search.profile else [*notes, NO_PROFILE]


def _could_use_teacher(search: Search, best: Candidate) -> bool:
    """Return whether to suggest a teacher: shifted photos, and no repair found. A new head alone is no repair."""
    unrepaired = best.step is Step.UNCHANGED or (best.step is Step.HEAD and best.parent is search.base)
    photos = search.model.inputs.kind == "photos" and search.classifies
    return unrepaired and photos and search.shifted is not False and search.site.teacher is None


def _why_unchanged(search: Search) -> str:
    if not search.site.adapter.tensors():
        return NO_NORMS
    return NO_SHIFT if search.shifted is False else NO_EVIDENCE


def _on_one_class(search: Search, best: Candidate) -> list[str]:
    share, number = search.base.seen.decisions.mix.max(0)
    if min(share, best.seen.decisions.mix[number]) < MOSTLY:
        return []
    return [ONE_CLASS.format(float(share), search.model.classes[int(number)])]


def _on_size(search: Search, best: Candidate) -> list[str]:
    """Return a note if objects differ much in size from the source's, judged by boxes or else by power spectra."""
    site = search.site
    zoom = 1.0
    if search.profile is not None and search.profile.object_size is not None:
        boxes = search.labelled.labels if len(search.labelled) else best.seen.outputs.logits
        if (size := search.model.task.label_free.object_size(boxes)) is not None:
            zoom = float(size / search.profile.object_size)
    elif site.source is not None and search.model.has_traits and search.model.inputs.kind == "photos":
        zoom = estimate_zoom(site.source, site.images, site.given.seed)
    return [RESIZE.format(zoom)] if max(zoom, 1 / zoom) >= MUCH_LARGER else []
