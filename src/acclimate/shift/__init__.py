"""How a site differs from the source, and moving a network's statistics to match."""
