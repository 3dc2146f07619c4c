"""A box around each object."""
