"""Errors, atomic files, seeds, progress and processes: what every layer may use."""

SOURCE = "source"  # the domain that the shared weights belong to
MAX_COUNT = 2000  # the most images that `label` asks for at once
