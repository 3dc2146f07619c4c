"""What `adapt` found out about a teacher."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TeacherTrial:
    """A teacher's score beside the base's, if there were labelled images to test it on, and whether it was used."""

    name: str
    objection: str | None = None  # why it was passed over; None if the adapter learnt from it
    tested_on: str | None = None  # "source" or "site"
    images: int = 0
    metric: str | None = None  # the task's first
    score: float | None = None
    base: float | None = None

    def unless(self, objection: str | None) -> "TeacherTrial":
        """Return a copy with this objection, unless it already has one."""
        return replace(self, objection=self.objection or objection)
