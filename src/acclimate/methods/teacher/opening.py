"""Opening a teacher, and finding out how it can give the student's classes."""

import os
from typing import Any

import torch

from acclimate.backbones import hubs
from acclimate.data.images import Images
from acclimate.data.labels import are_numbers, positions
from acclimate.data.loading import load_images
from acclimate.data.matching import is_nameless
from acclimate.engine.inputs import check_range
from acclimate.engine.runtime import Runtime
from acclimate.methods.teacher.running import Teacher
from acclimate.model import Adaptable
from acclimate.model.opening import load
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike


def open_teacher(net: PathLike | Adaptable, student: Adaptable, prompt: str | None) -> Adaptable:
    """Load the teacher. A CLIP or SigLIP gets a zero-shot head from the student's class names."""
    if not isinstance(net, Adaptable | str | os.PathLike):
        raise InputError(f"A teacher is a net's name, a model's file or an Adaptable, not a {type(net).__name__}.")
    form = student.task.codec.form
    if isinstance(net, str) and form in ("one", "many") and hubs.reads_text(net):
        if are_numbers(student.classes):
            raise InputError(
                f"{net} needs class names in words, and the model's are {listing(student.classes, 3)}. Name them "
                "with --classes FILE, or in Python with load(path, classes=[...]). Or else use a feature extractor as "
                "the teacher, such as hf:facebook/dinov2-small."
            )
        return load(net, classes=student.classes, prompt=prompt, task=student.task if form == "many" else None)
    if prompt is not None:
        raise InputError("--prompt goes with a CLIP or SigLIP, as MODEL with --classes or as a classifier's --teacher.")
    return net if isinstance(net, Adaptable) else load(net)


def teacher_for(student: Adaptable, model: Adaptable, data: Any, source: Any, runtime: Runtime, seed: int) -> Teacher:
    """Return `model` as the student's teacher. For a classifier, `data` and `source` are reloaded at its input size."""
    name = model.origin.net or model.origin.factory or type(model.net).__name__
    own = _own_classes(student, model)
    lacking = (student.classes[number] for number in (own < 0).nonzero()[:, 0].tolist())
    if missing := [name for name in lacking if not name.startswith(student.task.unused_classes)]:
        _check_features(student, model, name, missing)

    def view(images: Any) -> Images | None:
        if images is None or student.task.defaults.role != hubs.CLASSIFIER:
            return None
        wanted = model.preprocessing
        found = load_images(images, wanted, student.classes, labelled=False, seed=seed, remembered=student.readings)
        check_range(model, found)
        return found

    return Teacher(name, model.on(runtime.device), None if missing else own, view(data), view(source), runtime, seed)


def _own_classes(student: Adaptable, teacher: Adaptable) -> torch.Tensor:
    """The teacher's number for each of the student's classes, or −1 where it has none."""
    same_task = type(teacher.task.codec) is type(student.task.codec) and not teacher.origin.headless
    nameless = any(is_nameless(model.classes, model.readings) for model in (student, teacher))
    if not same_task or (nameless and teacher.classes != student.classes):
        return torch.full((len(student.classes),), -1)
    table = positions(set(student.classes), teacher.classes, "The teacher", strict=False)
    return torch.tensor([table.get(name, -1) for name in student.classes])


def _check_features(student: Adaptable, teacher: Adaptable, name: str, missing: list[str]) -> None:
    """Raise unless a linear probe can replace the teacher's missing classes. It needs one class per image or pixel."""
    chooses = student.task.codec.form == "one" or student.backbone.maps
    if not chooses or teacher.task.defaults.role != hubs.CLASSIFIER:
        raise InputError(
            f"{name} cannot teach this model, since it does not give {listing(map(repr, missing), 4)} in the task "
            f"'{student.task.name}'. Name a model of that task which has all of the classes, under the same names."
        )
