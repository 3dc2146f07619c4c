"""How figures are named and written, in the terminal and on pages alike."""

SHARES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "mean_average_precision": "Mean average precision",
    "f1": "F1",
    "confidence": "Mean confidence",
    "commonest": "Most predicted class",
}
NUMBERS = {"auroc": "AUROC", "mae": "MAE", "rmse": "RMSE"}


def title(metric: str) -> str:
    return (SHARES | NUMBERS).get(metric, metric)


def figure(metric: str, value: float | None, digits: int = 1) -> str:
    if value is None:
        return "undefined"
    return f"{100 * value:.{digits}f} %" if metric in SHARES else f"{value:.4g}"
