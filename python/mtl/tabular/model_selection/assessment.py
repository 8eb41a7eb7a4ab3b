"""`mtl.assess`: hold-out evaluation of a model against a linear baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import polars as pl

from mtl.errors import emit_warning
from mtl.tabular.frames import ProgressCallback
from mtl.tabular.model import Model, fit_training_set
from mtl.tabular.model_selection.linear_baseline import compute_linear_rmse
from mtl.tabular.model_selection.splits import Split, split_by_time, split_from_tables
from mtl.tabular.prediction import check_interval, check_quantiles
from mtl.tabular.preprocessing import ColumnNames, RoleArguments, TrainingSet, prepare_training_set
from mtl.tabular.schema import ExcludedRows, TrainerConfig, format_exclusions, resolve_method


@dataclass(frozen=True, eq=False)
class Assessment:
    """The result of `mtl.assess`.

    Attributes:
        scores: The columns of `Model.evaluate` on the held-out rows, and `linear_rmse`, the RMSE of
            a least-squares linear regression on the same rows.
        model: The evaluated model, which was fitted without the held-out rows.
        held_out: The number of held-out rows.
        unscored: The held-out rows that could not be scored, by column and cause.
    """

    scores: pl.DataFrame
    model: Model = field(repr=False)
    held_out: int
    unscored: tuple[ExcludedRows, ...]
    _full_set: TrainingSet = field(repr=False)

    def refit(self, progress: ProgressCallback | None = None) -> Model:
        """Fit a model with the same settings and seed to all rows, including the held-out ones.

        Args:
            progress: A function that is called periodically with the completed fraction.

        Returns:
            The new model.

        Raises:
            MtlError: If the fit would exceed the available memory.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> assessment = mtl.assess(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> assessment.refit().period[1] > assessment.model.period[1]
            True
        """
        seed = self.model.training.seed
        return fit_training_set(self._full_set, self.model.method, seed, progress)


def assess(
    frame: Any,
    target: ColumnNames,
    *,
    test: Any = None,
    interval: float | None = None,
    quantiles: float | Sequence[float] | None = None,
    method: str | TrainerConfig = "auto",
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **roles: Unpack[RoleArguments],
) -> Assessment:
    """Fit a model and score it on held-out rows, as the `mtl fit` command does.

    Args:
        frame: The training table; see `mtl.fit`.
        target: The column to predict, or a list of them.
        test: The table to score on. By default, the last fifth of each unit's rows is held out.
        interval: The nominal coverage of intervals, such as 0.9, to add their observed `coverage`.
        quantiles: The probabilities of quantiles, to add their mean `pinball` loss.
        method: The trainer; see `mtl.fit`.
        seed: The random seed.
        progress: A function that is called periodically with the completed fraction.
        **roles: The arguments of `mtl.fit` that describe the columns, such as `by` and `time`.

    Returns:
        The scores, with the evaluated model.

    Raises:
        MtlError: If `interval` or `quantiles` is not between 0 and 1, and in the same cases as
            `mtl.fit`.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> scores = mtl.assess(wind.train, **wind.fit, method=mtl.Auto(rules=4)).scores
        >>> (scores["rmse"] < scores["linear_rmse"]).all()
        True
    """
    config = resolve_method(method)
    interval, quantiles = check_interval(interval), check_quantiles(quantiles)
    if test is None:
        split = split_by_time(prepare_training_set(frame, target, **roles))
    else:
        split = split_from_tables(frame, test, target, **roles)
    split.full.emit_warnings()
    assessment = assess_split(split, config, seed, progress, interval, quantiles)
    if assessment.unscored:
        emit_warning(f"some held-out rows were not scored:{format_exclusions(assessment.unscored)}")
    return assessment


def assess_split(
    split: Split,
    method: TrainerConfig,
    seed: int,
    progress: ProgressCallback | None,
    interval: float | None = None,
    quantiles: Sequence[float] = (),
) -> Assessment:
    """Implement `assess` for a validated `split`."""
    model = fit_training_set(split.train, method, seed, progress)
    result = split.score_model(model, interval, quantiles)
    baseline = model.schema.to_task_frame().with_columns(compute_linear_rmse(model, split))
    scores = result.scores.join(baseline, ["unit", "target"], "left", maintain_order="left")
    return Assessment(scores, model, result.row_count, result.unscored, split.full)
