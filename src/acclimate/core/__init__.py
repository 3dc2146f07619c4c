"""Running a network that answers for each pixel."""
