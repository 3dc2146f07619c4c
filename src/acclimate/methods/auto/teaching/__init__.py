"""Learning from a teacher: it pseudo-labels the site's images, unless a test shows it to be of no use."""

from acclimate.methods.auto.search import Search
from acclimate.methods.auto.teaching.classes import ClassTeaching
from acclimate.methods.auto.teaching.labels import LabelTeaching
from acclimate.support.errors import InputError

Teaching = ClassTeaching | LabelTeaching


def teaching_for(search: Search) -> Teaching | None:
    if (teacher := search.site.teacher) is None:
        return None
    if search.classifies:
        return ClassTeaching(search, teacher)
    if not search.can_train():
        raise InputError(
            f"In the task '{search.model.task.name}', an adapter learns from a teacher only by training. Leave out "
            "--effort quick, and use a kind of adapter that has weights to train."
        )
    return LabelTeaching(search, teacher)
