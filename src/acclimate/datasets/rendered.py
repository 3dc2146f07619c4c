"""`rendered`: seeded house-number-like digits, drawn from the fonts that ship with Matplotlib and Pillow.

It stands in for SYNTH (Ganin and Lempitsky 2015), and is a different data set. System fonts are left out so
that the images do not depend on the machine.
"""

import functools
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from acclimate.support.seeds import seeded

GENERATOR = 1  # raise it whenever the images change
SPLITS = {"train": 60_000, "test": 10_000}
LUMA = (0.299, 0.587, 0.114)
SIZE = 32
GLYPH = 48  # side of a glyph's square mask
INK = 36  # height of the digit within it

DEJAVU = ("Sans", "Sans-Bold", "Sans-Oblique", "Sans-BoldOblique", "SansMono", "SansMono-Bold", "Serif")
# A font file and the code point of its zero. STIX holds further alphabets among its mathematical symbols.
FACES = (
    *((f"DejaVu{name}", ord("0")) for name in (*DEJAVU, "Serif-Bold", "Serif-Italic", "Serif-BoldItalic")),
    *((f"STIXGeneral{style}", ord("0")) for style in ("", "Bol", "Italic", "BolIta")),
    *((name, ord("0")) for name in ("cmr10", "cmb10", "cmss10", "cmti10", "cmtt10")),
    ("STIXGeneral", 0x1D7E2),
    ("STIXGeneral", 0x1D7F6),
    ("STIXGeneralBol", 0x1D7EC),
    (None, ord("0")),  # Pillow's Aileron
)
STROKES = (0, 2, 4)


def render(count: int, seed: object) -> tuple[Tensor, Tensor]:
    """`count`×3×32×32 uint8 images, and their labels, which cycle from 0 to 9."""
    labels = torch.arange(count) % 10
    with seeded(torch.device("cpu"), "rendered", seed):
        images = _photograph(*_draw(labels))
    return (images.clamp(0, 1) * 255).round().to(torch.uint8), labels


def _draw(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Masks N×1×32×32 of a centred digit with its neighbours, and of the plate that they are mounted on."""
    glyphs, widths = _glyphs()
    n = len(labels)
    font = torch.randint(len(glyphs), (n,))

    # Coordinates run from -1 to 1 in both the image and the glyph.
    height = _uniform(n, 0.62, 0.98) * GLYPH / INK
    width = height * _uniform(n, 0.45, 1.05)
    angle, slant = torch.randn(n) * math.radians(7), torch.randn(n) * 0.1
    cos, sin = angle.cos(), angle.sin()
    across = torch.stack([cos, slant - sin, torch.randn(n) * 0.07], dim=1) / width[:, None]
    down = torch.stack([sin, cos, torch.randn(n) * 0.05], dim=1) / height[:, None]
    grid = F.affine_grid(torch.stack([across, down], dim=1), [n, 1, SIZE, SIZE], align_corners=False)
    # A smooth wobble makes new letterforms out of few fonts.
    grid = grid + (_smooth(n, 2, 5) * _uniform(n, 0, 0.07).view(n, 1, 1, 1)).permute(0, 2, 3, 1)

    def place(digits: Tensor, offset: Tensor) -> Tensor:
        shift = torch.stack([offset, torch.zeros(n)], dim=1).view(n, 1, 1, 2)
        return F.grid_sample(glyphs[font, digits][:, None], grid - shift, align_corners=False)

    ink = place(labels, torch.zeros(n))
    plate = grid[..., 1].abs() < _uniform(n, 0.85, 1.6).view(n, 1, 1)
    gap = _uniform(n, 0.02, 0.3)
    for side in (-1, 1):
        digits, present = torch.randint(10, (n,)), torch.rand(n) < 0.55
        offset = widths[font, labels] + gap + widths[font, digits]
        ink = ink.maximum(place(digits, side * offset) * present.view(n, 1, 1, 1))
        edge = widths[font, labels] + _uniform(n, 0.15, 1.5) + 9 * present
        plate &= side * grid[..., 0] < edge.view(n, 1, 1)
    return ink, plate[:, None].float()


def _photograph(ink: Tensor, plate: Tensor) -> Tensor:
    """Colour the masks, then add a shadow, uneven light, blur and sensor noise."""
    n = len(ink)

    def amount(low: float, high: float) -> Tensor:
        return _uniform(n, low, high).view(n, 1, 1, 1)

    def colour(luma: Tensor) -> Tensor:
        tint = torch.randn(n, 3, 1, 1) * amount(0.01, 0.12)
        return luma + tint - (tint * torch.tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)

    contrast = amount(0.15, 0.65)
    dark = amount(0.05, 0.95) * (1 - contrast)
    light_ink = amount(0, 1) < 0.45
    paper = colour(dark + contrast * ~light_ink)
    wall = paper.lerp(colour(amount(0.1, 0.9)), amount(0, 0.8))
    images = wall.lerp(paper, plate) + _smooth(n, 1, 10) * contrast * amount(0, 0.12)

    moved = torch.eye(2, 3).repeat(n, 1, 1)
    moved[:, :, 2] = torch.randn(n, 2) * 0.07
    shadow = F.grid_sample(ink, F.affine_grid(moved, list(ink.shape), align_corners=False), align_corners=False)
    images = images * (1 - shadow * amount(-0.7, 0.7).clamp(min=0) * contrast)
    images = images.lerp(colour(dark + contrast * light_ink), ink)
    images = images * (1 + _smooth(n, 1, 3) * amount(0, 0.15))
    images = _blur(images + torch.randn(n, 1, SIZE, SIZE) * amount(0, 0.06), _uniform(n, 0.4, 1.9))
    return images + torch.randn_like(images) * amount(0, 0.008)


def _blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian blur with its own σ for each image, as a product with one matrix on either side."""
    positions = torch.arange(SIZE)
    distance = (positions[:, None] - positions).square()
    weights = (-distance / (2 * sigma.view(-1, 1, 1, 1) ** 2)).softmax(-1)
    # Far weights are denormal numbers, which are very slow to multiply.
    weights = weights * (weights > 1e-6)
    return weights @ images @ weights.mT


def _smooth(n: int, channels: int, cells: int) -> Tensor:
    return F.interpolate(torch.randn(n, channels, cells, cells), size=SIZE, mode="bicubic")


def _uniform(n: int, low: float, high: float) -> Tensor:
    return torch.empty(n).uniform_(low, high)


@functools.cache
def _glyphs() -> tuple[Tensor, Tensor]:
    """Centred masks, styles×10×48×48, and each digit's half-width in glyph coordinates."""
    import matplotlib

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    masks, widths = [], []
    for name, zero in FACES:
        if name == "cmti10" and not (folder / "cmti10.ttf").is_file():  # Matplotlib ships it from 3.11
            name = "STIXGeneralItalic"
        font = ImageFont.truetype(folder / f"{name}.ttf", 96) if name else ImageFont.load_default(96)
        for stroke in STROKES:
            for digit in range(10):
                sheet = Image.new("L", (160, 160))
                ImageDraw.Draw(sheet).text((24, 16), chr(zero + digit), 255, font, stroke_width=stroke)
                sheet = sheet.crop(sheet.getbbox())
                width = min(GLYPH, round(sheet.width * INK / sheet.height))
                mask = Image.new("L", (GLYPH, GLYPH))
                mask.paste(sheet.resize((width, INK)), ((GLYPH - width) // 2, (GLYPH - INK) // 2))
                masks.append(np.asarray(mask))
                widths.append(width / GLYPH)
    return torch.from_numpy(np.stack(masks)).view(-1, 10, GLYPH, GLYPH) / 255, torch.tensor(widths).view(-1, 10)
