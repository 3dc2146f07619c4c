"""The benchmark of methods without labels."""
