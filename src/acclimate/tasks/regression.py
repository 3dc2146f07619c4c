"""Numbers for each image."""

from torch import Tensor

from acclimate.data.targets import Numbers
from acclimate.tasks.base import Task


class Regression(Task):
    """Outputs and labels N×K, in the labels' own units. A NaN label is not known."""

    name = "regression"
    coding = Numbers()

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean of |output − y| over the known labels. Unlike Huber's loss, it has no threshold in their units."""
        known = ~labels.isnan()
        return ((outputs - labels.nan_to_num()).abs() * known).sum() / known.sum()

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        from sklearn.metrics import mean_absolute_error, root_mean_squared_error

        pair = labels[~labels.isnan()].numpy(), predictions[~labels.isnan()].numpy()
        return {"mae": float(mean_absolute_error(*pair)), "rmse": float(root_mean_squared_error(*pair))}

    def leading_metric(self, predictions: Tensor, labels: Tensor) -> float:
        return float((predictions - labels).abs().nanmean())

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).abs().nan_to_num().mean(1)

    def largest_change(self, first: Tensor, second: Tensor) -> Tensor:
        return (first - second).abs().mean(1)  # by the triangle inequality

    def per_class(self, predictions: Tensor, labels: Tensor) -> dict[int, float]:
        return {
            position: self.metrics(values, truth)["mae"]
            for position, (truth, values) in enumerate(zip(labels.T, predictions.T, strict=True))
            if not truth.isnan().all()
        }
