"""Views of a network, and what can be read from them."""

SOURCE = "source"  # the domain that the shared weights belong to
