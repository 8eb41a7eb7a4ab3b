"""The plot of a backtest's scores against the forecast horizon."""

import polars as pl

from mtl.atomic_write import PathLike
from mtl.figures import MUTED_COLOUR, create_figure, save_figure, truncate_label, use_style

_METRIC_TITLES = {"rmse": "RMSE", "coverage": "Interval coverage", "pinball": "Pinball loss"}


def draw_backtest(scores: pl.DataFrame, interval: float | None, path: PathLike) -> None:
    """Write a figure to `path` with a row of panels per target and a column per metric.

    The coverage panel marks the nominal coverage `interval`.
    """
    metrics = [metric for metric in _METRIC_TITLES if metric in scores.columns]
    scores_by_target = scores.drop_nulls("horizon").partition_by("target", as_dict=True)
    with use_style():
        figure = create_figure(1 + 3.6 * len(metrics), 2.9 * len(scores_by_target))
        grid = figure.subplots(len(scores_by_target), len(metrics), squeeze=False)
        for ((target,), target_scores), panels in zip(scores_by_target.items(), grid, strict=True):
            horizons = target_scores["horizon"]
            for metric, axes in zip(metrics, panels, strict=True):
                axes.plot(horizons, target_scores[metric], marker=".", label="forecast")
                if metric == "rmse":
                    naive_rmse = target_scores["naive_rmse"]
                    axes.plot(
                        horizons, naive_rmse, ".--", color=MUTED_COLOUR, label="seasonal naive"
                    )
                    axes.set_ylabel(truncate_label(str(target)))
                    axes.legend()
                if metric == "coverage":
                    axes.axhline(interval or 0, color=MUTED_COLOUR, linestyle="--")
                else:
                    axes.set_ylim(bottom=0)
                axes.set(title=_METRIC_TITLES[metric], xlabel="steps ahead")
        save_figure(figure, path)
