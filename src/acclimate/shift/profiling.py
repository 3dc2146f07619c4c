"""Measuring a `Profile` of the source, in one pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.backbones.moments import PositionRecorder, Recorder, measurable_layers
from acclimate.data.images import Images
from acclimate.engine.inference import all_outputs, summarise
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.summaries.gaussian import rank_in_group, within_covariance
from acclimate.summaries.profile import LayerProfile, Profile
from acclimate.support import SOURCE, parallel

MOST = 2048, 768  # images, for a cheap and for a costly network
MOST_WINDOWS = 128
POINTS = 200  # positions a class, for the centres of features that are maps
# The size grows with the groups, so a network with more classes than this gets clusters in their place.
MAX_CLASSES, MAX_CLUSTERS = 100, 32
CLASS_IMAGES, CLUSTER_IMAGES = 4, 32  # the least on average
SPARE_AXES = 8  # of the features, beside those that the groups' centres span


@torch.no_grad()
def measure_profile(model: Adaptable, images: Images, runtime: Runtime, seed: int) -> Profile:
    """Return the profile of the source `images`. Unlabelled images and pixels count as their predicted class."""
    measure = _by_position if images.windowed and model.backbone.maps else _by_image
    return measure(model.on(runtime.device), images, runtime, seed)


def _by_image(model: Adaptable, images: Images, runtime: Runtime, seed: int) -> Profile:
    classes = len(model.classes)
    few_classes = classes <= MAX_CLASSES and len(images) >= CLASS_IMAGES * classes
    stratified = few_classes and images.by_class
    sample = images.shuffled("profile", seed)
    if stratified:
        sample = sample[rank_in_group(sample.labels).argsort(stable=True)]  # so that a rare class is measured well too
    sample = sample[: model.budget.images(*MOST)]

    view = model.view(SOURCE)
    recorders = {path: Recorder(view, path, model.backbone, len(sample)) for path in measurable_layers(view)}
    seen = summarise("Profiling the source", Network(view, model, runtime), sample, runtime.device, seed)
    decisions = model.task.label_free.decisions(seen) if few_classes else None
    if decisions is None:
        groups = _clusters(seen.features, max(1, min(MAX_CLUSTERS, len(sample) // CLUSTER_IMAGES)))
    else:
        groups = torch.where(sample.known, sample.labels, decisions.classes)
    parallel.follow_leader([groups])

    present, groups, counts = groups.unique(return_inverse=True, return_counts=True)
    averaging = _averaging(groups, len(present))
    layers = {}
    for path, recorder in recorders.items():
        if (moments := recorder.moments) is not None and len(moments.means) == len(sample):
            means = averaging @ moments.means.cpu()
            offsets = (moments.means.cpu() - means[groups]).square()
            layers[path] = LayerProfile(means, averaging @ (moments.variances.cpu() + offsets), offsets.mean(0))
    totals = torch.bincount(images.labels)[present] if stratified else counts
    space = _feature_space(seen.features, groups, averaging)
    size = model.task.label_free.object_size(sample.labelled().labels if sample.known.any() else seen.logits)
    return Profile(totals / totals.sum(), counts, None if decisions is None else present, layers, *space, size)


def _by_position(model: Adaptable, images: Images, runtime: Runtime, seed: int) -> Profile:
    """Return a profile by pixel class. One pass pseudo-labels unlabelled pixels, and a second measures each class."""
    sample = images.shuffled("profile", seed).take_windows(MOST_WINDOWS)
    seen = all_outputs(model, SOURCE, sample, runtime, seed)
    decisions = model.task.label_free.decisions(seen)
    assert decisions is not None
    classes = decisions.classes.view_as(seen.logits[:, 0])
    if sample.known.any():
        classes = classes.where(sample.labels == sample.blank, sample.labels.long())
    parallel.follow_leader([classes])
    present, groups, positions = classes.unique(return_inverse=True, return_counts=True)

    view = model.view(SOURCE)
    recorders = {path: PositionRecorder(view, path, model.backbone, groups) for path in measurable_layers(view)}
    summarise("Profiling the source", Network(view, model, runtime), sample, runtime.device, seed)
    layers = {
        path: LayerProfile(*recorder.by_group(moments), moments.means.var(0).cpu())
        for path, recorder in recorders.items()
        if (moments := recorder.moments) is not None and len(moments.means) == len(sample)
    }
    spread_out = groups.flatten()[::7]
    some = rank_in_group(spread_out) < POINTS
    averaging = _averaging(spread_out[some], len(present))
    space = _feature_space(decisions.features[::7][some], spread_out[some], averaging)
    shares = positions / positions.sum()
    return Profile(shares, shares * len(sample), present, layers, *space)


def _averaging(groups: Tensor, count: int) -> Tensor:
    """G×N: the matrix that takes each group's mean."""
    members = F.one_hot(groups, count)
    return (members / members.sum(0).clamp(min=1)).T


def _feature_space(features: Tensor, groups: Tensor, averaging: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the features' mean, their whitening projection, and each group's centroid under it."""
    centre = features.mean(0)
    projection = _whitening(features - centre, groups, averaging)
    return centre, projection, averaging @ (features - centre) @ projection


def _clusters(features: Tensor, count: int) -> Tensor:
    from sklearn.cluster import KMeans

    directions = F.normalize(features - features.mean(0))
    count = min(count, len(directions.unique(dim=0)))
    return torch.from_numpy(KMeans(count, n_init=1, random_state=0).fit_predict(directions.numpy())).long()


def _whitening(centred: Tensor, groups: Tensor, averaging: Tensor) -> Tensor:
    """Return a D×d projection onto the principal axes, scaled so that the within-group covariance is the identity."""
    centred = centred.double()
    axes = torch.linalg.svd(centred, full_matrices=False)[2][: max(16, len(averaging) + SPARE_AXES)].T
    covariance = within_covariance(centred @ axes, groups)
    covariance += (0.02 * covariance.diagonal().mean() + 1e-12) * torch.eye(len(covariance))  # some axes may be dead
    return (axes @ torch.linalg.inv(torch.linalg.cholesky(covariance)).T).float()
