"""Learning from a teacher: it pseudo-labels the site's images, unless a test shows it to be of no use."""

from acclimate.methods.auto.search import Search
from acclimate.methods.auto.teaching.classes import ClassTeaching
from acclimate.methods.auto.teaching.labels import LabelTeaching

Teaching = ClassTeaching | LabelTeaching


def teaching_for(search: Search) -> Teaching | None:
    if (teacher := search.site.teacher) is None:
        return None
    return ClassTeaching(search, teacher) if search.classifies else LabelTeaching(search, teacher)
