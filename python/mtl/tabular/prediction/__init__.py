"""Prediction for frames, Polars expressions and arrays."""

from mtl.tabular.prediction.diagnostics import DiagnosticLog
from mtl.tabular.prediction.options import PredictOptions
from mtl.tabular.prediction.predictor import Predictor
from mtl.tabular.prediction.quantile_levels import check_interval, check_quantiles
