"""Accuracy metrics that are computed independently of `mtl`."""

import numpy as np


def compute_rmse(actual, predicted):
    """Return the RMSE of two series or arrays. A missing value makes the result NaN."""
    actual, predicted = np.asarray(actual, np.float64), np.asarray(predicted, np.float64)
    assert actual.shape == predicted.shape
    return float(np.sqrt(np.mean((actual - predicted) ** 2)))


def compute_prediction_rmse(frame, predictions, target):
    """Return the RMSE of `predictions["<target>_pred"]` against `frame[target]`, ignoring nulls."""
    return (frame[target] - predictions[f"{target}_pred"]).pow(2).mean() ** 0.5


def compute_model_rmse(model, frame, actual_column=None, **predict_options):
    """Return the RMSE of `model`'s first target against `actual_column` (default: that target)."""
    target = model.targets[0]
    predictions = model.predict(frame, **predict_options)
    return compute_rmse(frame[actual_column or target], predictions[f"{target}_pred"])


def compute_coverage(frame, predictions, target):
    """Return the fraction of `frame[target]` that lies inside the intervals in `predictions`."""
    lower, upper = predictions[f"{target}_lower"], predictions[f"{target}_upper"]
    return frame[target].is_between(lower, upper).mean()
