"""A colour for each class."""

import colorsys

SHADES = ((0.85, 1.0), (0.5, 0.95), (1.0, 0.6))  # saturation and value


def rgb_of(position: int) -> tuple[int, ...]:
    """Return a class's RGB colour. Hues lie a golden angle apart, so the first few classes are easy to tell apart."""
    shares = colorsys.hsv_to_rgb((0.56 + 0.382 * position) % 1, *SHADES[position % 3])
    return tuple(round(255 * share) for share in shares)


def colour_of(position: int) -> str:
    return f"#{bytes(rgb_of(position)).hex()}"
