"""A small differentiable model of how one camera differs from another. It starts as the identity."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each part is a vector of parameters in units of its usual size, so that one learning rate and one penalty suit all.
BLUR_STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))  # down and across: a lens blurs along all four, motion along one
NOISES = ("grain", "grey grain", "shot", "blotches", "haze", "rows", "columns", "exposure", "cast")
FAINT = 0.05  # where noise starts: at zero, its level would have no gradient
RARE = -9.0  # the logit of the lowest rate of stuck pixels
NEVER = -7.0  # the logit below which a fitted camera has no stuck pixels
SUSPECTED = 1.5  # the starting value of `stuck`: one pixel in two hundred
SOFTNESS = 0.2  # of the relaxed choice of stuck pixels (Maddison et al. 2017)
MARGIN = 8  # mirrored pixels, so that blur does not wrap around


def positions(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """2×H×W: each pixel's place down and across the frame, from −1 to 1."""
    down, across = (torch.linspace(-1, 1, side, device=device) for side in (height, width))
    return torch.stack(torch.meshgrid(down, across, indexing="ij"))


def shading_terms(places: Tensor) -> Tensor:
    """…×5×H×W from …×2×H×W: the polynomials up to the second degree that average zero over the frame."""
    down, across = places.unbind(-3)
    return torch.stack([down, across, down * across, down.square() - 1 / 3, across.square() - 1 / 3], dim=-3)


class Camera(nn.Module):
    """Light passes a lens (blur, glare, shading), a response (colour, tone) and a sensor (noise, stuck pixels).

    Images are N×C×H×W, from `black` to `white`. The result is cut off at `limits`, in units of that range.
    """

    def __init__(
        self, channels: int, black: float = 0.0, white: float = 1.0, limits: tuple[float, float] = (0.0, 1.0)
    ) -> None:
        super().__init__()
        self.black = black
        self.white = white
        self.limits = limits
        self.blur = nn.Parameter(torch.zeros(len(BLUR_STEPS)))
        self.sharpening = nn.Parameter(torch.zeros(1))
        self.glare = nn.Parameter(torch.zeros(1))
        self.shading = nn.Parameter(torch.zeros(5))
        self.gain = nn.Parameter(torch.zeros(1))
        self.offset = nn.Parameter(torch.zeros(1))
        self.saturation = nn.Parameter(torch.zeros(1))
        self.balance = nn.Parameter(torch.zeros(2, channels))  # each channel's own gain and offset
        self.crosstalk = nn.Parameter(torch.zeros(channels, channels))
        self.bends = nn.Parameter(torch.zeros(2, 1 + channels))  # of the tone curve: for all channels, then for each
        self.noise = nn.Parameter(torch.full((len(NOISES),), FAINT))
        self.stuck = nn.Parameter(torch.zeros(2, 2))  # dead and hot, for single photosites and for whole pixels

    def forward(self, images: Tensor, generator: torch.Generator | None = None, places: Tensor | None = None) -> Tensor:
        """Return the images as this camera shows them. `places`, N×2×H×W, locate crops within their larger frames."""
        span = self.white - self.black
        clean = self.response(self.lens((images - self.black) / span, places))
        return self.sensor(clean, generator).clamp(*self.limits) * span + self.black

    @property
    def blur_variances(self) -> Tensor:
        """The blur's variance along each of `BLUR_STEPS`, in squared steps."""
        return self.blur.expm1() / 2

    @property
    def noise_levels(self) -> dict[str, Tensor]:
        """The standard deviation of each kind of noise."""
        return dict(zip(NOISES, 0.1 * self.noise, strict=True))

    @property
    def stuck_logits(self) -> Tensor:
        logits = RARE + 2.5 * self.stuck
        return logits if self.training else logits.masked_fill(logits < NEVER, -math.inf)

    def lens(self, images: Tensor, places: Tensor | None = None) -> Tensor:
        blurred = self._blurred(images)
        veil = blurred.mean((2, 3), keepdim=True)
        height, width = images.shape[2:]
        terms = shading_terms(positions(height, width, images.device) if places is None else places)
        shade = 0.3 * (terms * self.shading[:, None, None]).sum(-3, keepdim=True)
        return veil.lerp(blurred, (-self.glare).exp()) * shade.exp()

    def response(self, light: Tensor) -> Tensor:
        """A tone curve x + x(1 − x)(a + b(2x − 1)), and then an affine map of the colours."""
        channels = light.shape[1]
        bow, twist = (self.bends[:, :1] + self.bends[:, 1:] / 2)[..., None, None]
        toned = light + light * (1 - light) * (bow + twist * (2 * light - 1))
        grey = light.new_full((channels, channels), 1 / channels)
        tints = torch.eye(channels, device=light.device) - grey
        mixing = grey + (1 + self.saturation / 2) * tints + 0.3 * self.crosstalk @ tints
        gains = (0.7 * self.gain + 0.3 * self.balance[0]).exp()
        offsets = 0.3 * self.offset + 0.1 * self.balance[1]
        mixed = (gains[:, None] * mixing) @ toned.flatten(2) + offsets[:, None]
        return mixed.view(light.shape)

    def sensor(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        count, channels, height, width = images.shape
        normal = partial(torch.randn, count, generator=generator, device=images.device)
        uniform = partial(torch.rand, count, generator=generator, device=images.device)
        level = self.noise_levels

        def smooth(field: Tensor) -> Tensor:
            return F.interpolate(field, (height, width), mode="bilinear")

        grey = level["grey grain"] * normal(1, height, width) + level["haze"] * smooth(normal(1, 3, 3))
        grey = grey + level["rows"] * normal(1, height, 1) + level["columns"] * normal(1, 1, width)
        blotches = smooth(normal(channels, math.ceil(height / 4), math.ceil(width / 4)))
        variance = level["grain"].square() + 2 * level["shot"].square() * images.detach().clamp(min=0)
        noisy = images * (1 + 2 * level["exposure"] * normal(1, 1, 1)) + level["cast"] * normal(channels, 1, 1)
        noisy = noisy + grey + level["blotches"] * blotches + (variance + 1e-12).sqrt() * normal(*images.shape[1:])
        for planes, (dead, hot) in zip((channels, 1), self.stuck_logits, strict=True):
            chance = uniform(planes, height, width).logit(eps=1e-7)
            noisy = noisy * self._chosen(chance - dead)
            noisy = 1 - (1 - noisy) * self._chosen(-chance - hot)
        return noisy

    @torch.no_grad()
    def suspect_stuck_pixels(self) -> None:
        """Raise the rate of stuck pixels before fitting, since a very low rate has almost no gradient."""
        self.stuck.fill_(SUSPECTED)

    def parts(self) -> list[list[Tensor]]:
        """Return the parameters in groups that are pruned together. A group has no effect at zero."""
        hue = [self.saturation, self.balance, self.crosstalk]
        tone = [self.glare, self.gain, self.offset, self.bends]
        return [[self.blur, self.sharpening], [self.shading], [*hue], [*tone], [self.noise], [self.stuck]]

    def penalty(self) -> Tensor:
        """Return a regulariser that favours small changes (L2) and few effects (L1)."""
        sparse = [self.blur, self.sharpening, self.glare, self.shading, self.noise, self.stuck]
        small = [self.gain, self.offset, self.saturation, self.balance, self.crosstalk, self.bends]
        return torch.cat([p.flatten().abs() for p in sparse] + [p.flatten().square() for p in small]).sum()

    @torch.no_grad()
    def keep_physical(self) -> None:
        """Clamp the parameters, so that no variance is negative and the tone curve stays nearly monotonic."""
        self.blur.clamp_(0, 4)
        self.sharpening.clamp_(0, 2)
        self.noise.clamp_(min=FAINT / 5)
        self.stuck.clamp_(0, 3.4)
        self.bends.clamp_(-1.5, 1.5)

    def _chosen(self, margin: Tensor) -> Tensor:
        """1 where the margin is positive and 0 elsewhere, with a soft edge while the camera is fitted."""
        return (margin / SOFTNESS).sigmoid() if self.training else (margin > 0).float()

    def _blurred(self, images: Tensor) -> Tensor:
        """Blur and sharpen by FFT. A Gaussian of variance v along step s scales frequency ω by exp(−v(1 − cos ω·s))."""
        margin = min(MARGIN, min(images.shape[2:]) // 8)
        padded = F.pad(images, 4 * [margin], mode="reflect")
        down = 2 * math.pi * torch.fft.fftfreq(padded.shape[2], device=images.device)[:, None]
        across = 2 * math.pi * torch.fft.rfftfreq(padded.shape[3], device=images.device)
        losses = torch.stack([1 - (rows * down + columns * across).cos() for rows, columns in BLUR_STEPS], dim=-1)
        transfer = (-losses @ self.blur_variances).exp() * (1 + self.sharpening * losses.mean(-1))
        blurred = torch.fft.irfft2(torch.fft.rfft2(padded) * transfer, padded.shape[2:])
        return blurred[:, :, margin : margin + images.shape[2], margin : margin + images.shape[3]]
