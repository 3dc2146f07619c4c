"""Small networks and their sites, which several benchmarks share."""
