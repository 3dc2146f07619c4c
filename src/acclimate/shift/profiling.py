"""Measuring a `Profile` of the source, in one pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.data.scenes import VOID
from acclimate.engine.inference import all_outputs, collect, counted
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.shift.moments import PixelRecorder, Recorder, measurable_layers
from acclimate.summaries.profile import LayerProfile, Profile
from acclimate.support import SOURCE, parallel

MOST, MOST_LARGE, MOST_SCENES = 2048, 768, 128  # images
POINTS = 200  # pixels a class, for the centres of a segmenter's features
# The size grows with the groups, so a network with more classes than this gets clusters in their place.
MAX_CLASSES, MAX_CLUSTERS = 100, 32
CLASS_IMAGES, CLUSTER_IMAGES = 4, 32  # the least on average
SPARE_AXES = 8  # of the features, beside those that the groups' centres span


@torch.no_grad()
def measure_profile(model: Adaptable, images: Images, runtime: Runtime, seed: int) -> Profile:
    """Images without a label count as the class that the network gives them."""
    if model.task.spatial:
        return _by_pixel(
            model.on(runtime.device), images.shuffled("profile", seed).covering(MOST_SCENES), runtime, seed
        )
    classes = len(model.classes)
    by_class = model.task.categorical and classes <= MAX_CLASSES and len(images) >= CLASS_IMAGES * classes
    all_labelled = by_class and bool(images.known.all())
    sample = images.shuffled("profile", seed)
    if all_labelled:
        sample = sample[_turns(sample.labels).argsort(stable=True)]  # so that a rare class is measured well too
    sample = sample[: MOST_LARGE if model.inputs.large else MOST]

    model = model.on(runtime.device)
    view = model.view(SOURCE)
    recorders = {path: Recorder(view, path) for path in measurable_layers(view)}
    with counted("Profiling the source", sample, 32, runtime.device, seed) as batches:
        logits, features = collect(map(Network(view, model, runtime), batches), len(sample))
    if by_class:
        groups = torch.where(sample.known, sample.labels, model.task.predict(logits).argmax(1))
    else:
        groups = _clusters(features, max(1, min(MAX_CLUSTERS, len(sample) // CLUSTER_IMAGES)))
    parallel.follow_leader([groups])

    present, groups, counts = groups.unique(return_inverse=True, return_counts=True)
    averaging = (F.one_hot(groups) / counts).T
    layers = {}
    for path, recorder in recorders.items():
        if (moments := recorder.moments) is not None and len(moments.means) == len(sample):
            means = averaging @ moments.means.cpu()
            offsets = (moments.means.cpu() - means[groups]).square()
            layers[path] = LayerProfile(means, averaging @ (moments.variances.cpu() + offsets), offsets.mean(0))
    totals = images.labels.bincount()[present] if all_labelled else counts
    centre = features.mean(0)
    projection = _whitening(features - centre, groups, averaging)
    centres = averaging @ (features - centre) @ projection
    return Profile(totals / totals.sum(), counts, present if by_class else None, layers, centre, projection, centres)


def _by_pixel(model: Adaptable, sample: Images, runtime: Runtime, seed: int) -> Profile:
    """A first pass gives a class to the pixels that no mask does, and a second measures each class."""
    logits, features = all_outputs(model, SOURCE, sample, runtime, seed)
    classes = model.task.predict(logits).argmax(1) if model.task.categorical else torch.zeros_like(logits[:, 0]).long()
    if sample.known.any():
        classes = classes.where(sample.labels == VOID, sample.labels.long())
    parallel.follow_leader([classes])
    present, groups, pixels = classes.unique(return_inverse=True, return_counts=True)

    view = model.view(SOURCE)
    recorders = {path: PixelRecorder(view, path, groups, len(present)) for path in measurable_layers(view)}
    network = Network(view, model, runtime)
    with counted("Profiling the source", sample, 32, runtime.device, seed) as batches:
        for batch in batches:
            network(batch)
    layers = {
        path: LayerProfile(*recorder.by_class(moments), moments.means.var(0).cpu())
        for path, recorder in recorders.items()
        if (moments := recorder.moments) is not None and len(moments.means) == len(sample)
    }
    some = _turns(groups.flatten()[::7]) < POINTS
    points, groups = features.movedim(1, -1).flatten(0, -2)[::7][some], groups.flatten()[::7][some]
    members = F.one_hot(groups, len(present))
    centre, averaging = points.mean(0), (members / members.sum(0).clamp(min=1)).T
    projection, shares = _whitening(points - centre, groups, averaging), pixels / pixels.sum()
    centres = averaging @ (points - centre) @ projection
    return Profile(
        shares, shares * len(sample), present if model.task.categorical else None, layers, centre, projection, centres
    )


def _turns(labels: Tensor) -> Tensor:
    """For each image, how many of its class come before it."""
    order = labels.argsort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(labels[order], labels[order]))[order.argsort()]


def _clusters(features: Tensor, count: int) -> Tensor:
    from sklearn.cluster import KMeans

    directions = F.normalize(features - features.mean(0))
    count = min(count, len(directions.unique(dim=0)))
    return torch.from_numpy(KMeans(count, n_init=1, random_state=0).fit_predict(directions.numpy())).long()


def _whitening(centred: Tensor, groups: Tensor, averaging: Tensor) -> Tensor:
    """D×d: onto the main axes, scaled so that the covariance within a group is the identity."""
    centred = centred.double()
    axes = torch.linalg.svd(centred, full_matrices=False)[2][: max(16, len(averaging) + SPARE_AXES)].T
    points = centred @ axes
    residuals = points - (averaging.double() @ points)[groups]
    covariance = residuals.T @ residuals / max(1, len(points) - len(averaging))
    covariance += (0.02 * covariance.diagonal().mean() + 1e-12) * torch.eye(len(covariance))  # some axes may be dead
    return (axes @ torch.linalg.inv(torch.linalg.cholesky(covariance)).T).float()
