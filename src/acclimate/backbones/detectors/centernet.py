"""The built-in detector: objects are peaks (Zhou et al. 2019), with boxes learnt around each (Liu et al. 2020)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.backbones.detectors.boxes import CLASS, CORNERS, SCORE, areas, iou, rows_of, scale_of, to_centres
from acclimate.backbones.detectors.family import Family
from acclimate.backbones.unet import block

PRIOR = 0.02  # of an object at a position, before training
REACH = 0.08  # from a position to a box's side before training, as a share of the image's
SPREAD = 0.12  # the deviation of an object's peak, as a share of its sides
BOX_WEIGHT = 3.0
LEAST_SCORE, SAME = 0.02, 0.5  # SAME is the IoU threshold of NMS


class CenterNet(nn.Module):
    """Gives N×(K + 4)×H/4×W/4: a logit for each class, and the logarithms of the distances to a box's four sides."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(block(3, 16, 2), block(16, 24, 2))
        self.middle = nn.Sequential(block(24, 48, 2), block(48, 48))
        self.coarse = nn.Sequential(block(48, 64, 2), block(64, 64), block(64, 64, dilation=2), block(64, 48, kernel=1))
        self.merge = block(48, 24)
        self.head = block(24, 24)
        self.classifier = nn.Conv2d(24, classes + 4, 1)
        with torch.no_grad():
            bias = self.classifier.get_parameter("bias")
            bias[:-4] = math.log(PRIOR / (1 - PRIOR))
            bias[-4:] = math.log(REACH)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        middle = self.middle(fine)
        middle = self.merge(middle + F.interpolate(self.coarse(middle), middle.shape[2:]))
        return self.classifier(self.head(fine + F.interpolate(middle, fine.shape[2:])))


class CenterNetFamily(Family):
    publisher = "centernet"
    threshold = 0.3
    most = 100

    def __init__(self, net: CenterNet) -> None:
        self.width = net.classifier.out_channels - 4

    def detect(self, view: nn.Module, inputs: Tensor) -> Tensor:
        maps = view(inputs).detach().float()
        heat = maps[:, :-4].sigmoid()
        peaks = (heat * (heat >= F.max_pool2d(heat, 3, 1, 1))).flatten(1)
        scores, chosen = peaks.topk(min(self.most, peaks.shape[1]))
        positions = maps.shape[2] * maps.shape[3]
        classes = chosen // positions
        corners = _corners(maps).gather(1, (chosen % positions)[..., None].expand(-1, -1, 4)).clamp(0, 1)
        # Fast NMS (Bolya et al. 2019), which is one matrix for a whole batch.
        overlaps = iou(corners[:, :, None], corners[:, None]) * (classes[:, :, None] == classes[:, None])
        kept = (overlaps.triu(1).amax(1) < SAME) & (scores >= LEAST_SCORE)
        rows = rows_of(corners, scores, classes) * kept[..., None]
        order = rows[..., SCORE].topk(rows.shape[1]).indices
        return rows.gather(1, order[..., None].expand(-1, -1, 6))

    def completed(self, view: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        return labels  # its loss leaves crowds out by itself

    def loss(self, view: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        maps = view(inputs).float()
        parts = [_losses(maps[row : row + 1], rows) for row, rows in enumerate(labels)]
        return torch.stack(parts).sum() / (labels[..., SCORE] > 0).sum().clamp(min=1)


def _centres(maps: Tensor) -> Tensor:
    """P×2: the x and y of each position, as fractions."""
    down, across = ((torch.arange(side, device=maps.device) + 0.5) / side for side in maps.shape[2:])
    return torch.stack(torch.meshgrid(across, down, indexing="xy"), dim=-1).flatten(0, 1)


def _corners(maps: Tensor) -> Tensor:
    """N×P×4: the box predicted at each position."""
    distances = maps[:, -4:].flatten(2).mT.clamp(max=1).exp()
    centres = _centres(maps)
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1)


def _losses(maps: Tensor, objects: Tensor) -> Tensor:
    """Return one image's loss, summed over its objects.

    With y a Gaussian around each object's centre, the focal loss is −(1 − p)² ln p where y = 1, and
    −(1 − y)⁴ p² ln(1 − p) elsewhere. Each object also costs 1 − IoU, averaged over the positions under its Gaussian.
    """
    logits = maps[0, :-4].flatten(1)
    cells = scale_of(maps, *maps.shape[2:])[:2]
    centre, sides = to_centres(objects[:, CORNERS]).split(2, dim=1)
    centre = ((centre * cells).floor().minimum(cells - 1) + 0.5) / cells
    deviation = (SPREAD * sides).maximum(0.4 / cells)
    peaks = (-((_centres(maps) - centre[:, None]) / deviation[:, None]).square().sum(2) / 2).exp()  # M×P
    is_object = objects[:, SCORE, None] > 0  # not an empty row or a crowd. Selecting rows would wait for the device.
    peaks = peaks * is_object
    classes = objects[:, CLASS, None].long().expand_as(peaks)
    within = ((_centres(maps) >= objects[:, None, :2]) & (_centres(maps) <= objects[:, None, 2:4])).all(2)
    unknown = torch.zeros_like(logits).scatter_reduce(
        0, classes, (within & (objects[:, SCORE, None] < 0)).float(), "amax"
    )
    heat = torch.zeros_like(logits).scatter_reduce(0, classes, peaks, "amax")
    probabilities = logits.sigmoid()
    found = (1 - probabilities).square() * F.logsigmoid(logits)
    absent = (1 - heat) ** 4 * probabilities.square() * F.logsigmoid(-logits)
    focal = -torch.where(heat > 0.9999, found, absent * (1 - unknown)).sum()
    if not len(objects):
        return focal
    # A position that is equally near two objects is assigned to the smaller.
    owner = torch.where(is_object, peaks - 1e-3 * areas(objects[:, CORNERS])[:, None], -1).argmax(0)
    weights = (peaks / peaks.sum(1, keepdim=True).clamp(min=1e-12)).gather(0, owner[None])[0]
    return focal + BOX_WEIGHT * weights @ (1 - iou(_corners(maps)[0], objects[owner, CORNERS]))
