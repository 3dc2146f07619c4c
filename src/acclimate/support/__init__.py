"""Errors, atomic files, seeds, progress and processes: what every layer may use."""
