"""The results of a comparison of methods, as tables."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from mtl.errors import MtlError
from mtl.tabular.model import Model
from mtl.tabular.model_selection.paired_tests import PairedTestResult, run_paired_test
from mtl.tabular.schema import Float64Array, Schema

BASELINE_METHOD = "single"
METRICS = ("train_rmse", "train_mae", "test_rmse", "test_mae", "seconds")
_KEY_COLUMNS = ("method", "unit", "target")


@dataclass(frozen=True, eq=False)
class ComparisonTrial:
    """One fit of one method."""

    method: str
    model: Model
    """Its `training` has the seed, and each epoch's errors, learning rates and conflicts."""
    seconds: float
    scores: pl.DataFrame
    """One row per task, with its held-out row count and its training and test RMSE and MAE."""


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `mtl.compare`.

    Attributes:
        trials: One fit per method and seed.
        held_out: The rows on which every trial was scored, in time order within each unit.
    """

    trials: tuple[ComparisonTrial, ...]
    held_out: pl.DataFrame

    @property
    def schema(self) -> Schema:
        """The schema, which is the same for all trials."""
        return self.trials[0].model.schema

    @property
    def methods(self) -> tuple[str, ...]:
        """The labels of the methods, in order."""
        return tuple(dict.fromkeys(trial.method for trial in self.trials))

    def get_trials(self, method: str) -> list[ComparisonTrial]:
        """Return the trials of `method`, ordered by seed."""
        if method not in self.methods:
            raise MtlError(
                f'method "{method}" was not compared, expected one of {", ".join(self.methods)}'
            )
        return [trial for trial in self.trials if trial.method == method]

    def scores(self) -> pl.DataFrame:
        """Return the scores of every trial.

        Returns:
            One row per `method`, `seed` and task, with the number of held-out `rows`, the training
            and test RMSE and MAE, and the `seconds` that the fit took.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> rows = wind.train.gather_every(50)
            >>> comparison = mtl.compare(rows, **wind.fit, methods=["single", "jgda"], seeds=2)
            >>> comparison.scores().height  # 2 methods, 2 seeds and 4 turbines
            16
        """
        return pl.concat(
            trial.scores.select(
                pl.lit(trial.method).alias("method"),
                pl.lit(trial.model.training.seed, pl.Int64).alias("seed"),
                pl.all(),
                seconds=trial.seconds,
            )
            for trial in self.trials
        )

    def summary(self) -> pl.DataFrame:
        """Aggregate `scores` over the seeds.

        Returns:
            One row per method and task, with the mean of each metric, and its standard deviation as
            `<metric>_sd`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> rows = wind.train.gather_every(50)
            >>> comparison = mtl.compare(rows, **wind.fit, methods=["single", "jgda"], seeds=2)
            >>> comparison.summary().select("method", "test_rmse", "test_rmse_sd").shape
            (8, 3)
        """
        groups = self.scores().group_by(_KEY_COLUMNS, maintain_order=True).agg("rows", *METRICS)
        statistics = (
            statistic
            for name in METRICS
            for statistic in (pl.col(name).list.mean(), pl.col(name).list.std().name.suffix("_sd"))
        )
        return groups.select(*_KEY_COLUMNS, pl.col("rows").list.first(), *statistics)

    def tests(self, against: str = BASELINE_METHOD) -> pl.DataFrame:
        """Test whether each method has smaller absolute errors than a baseline.

        Args:
            against: The label of the baseline method.

        Returns:
            One row per other method and task. `gain` is the mean reduction of the absolute error
            over rows and seeds. `t`, `df` and `p` are the paper's paired t-test, which assumes
            independent rows. `low` and `high` bound a 95% confidence interval that does not: it
            resamples the seeds, and blocks of `block` consecutive rows.

        Raises:
            MtlError: If `against` is not one of `methods`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> rows = wind.train.gather_every(50)
            >>> comparison = mtl.compare(rows, **wind.fit, methods=["single", "jgda"], seeds=2)
            >>> comparison.tests().columns[3:]
            ['gain', 't', 'df', 'p', 'low', 'high', 'block']
        """
        baseline_errors, tasks = self.errors(against), self.schema.to_task_frame().rows()
        rows = [
            (method, *task, *run_paired_test(np.abs(baseline) - np.abs(errors)))
            for method in self.methods
            if method != against
            for task, baseline, errors in zip(
                tasks, baseline_errors, self.errors(method), strict=True
            )
        ]
        schema: dict[str, Any] = dict.fromkeys(_KEY_COLUMNS, str) | PairedTestResult.__annotations__
        return pl.DataFrame(rows, schema, orient="row").fill_nan(None)

    def get_actual_values(self) -> list[Float64Array]:
        """Return each task's held-out values in time order, with NaN for a missing one."""
        return self._split_by_task([self.held_out[name].to_numpy() for name in self.schema.targets])

    def errors(self, method: str) -> list[Float64Array]:
        """Return the errors of one method on the held-out rows.

        Args:
            method: The label of the method.

        Returns:
            For each task, an array of shape (seeds, rows) of predicted minus actual values, with
            NaN where either is missing.

        Raises:
            MtlError: If `method` is not one of `methods`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> rows = wind.train.gather_every(50)
            >>> comparison = mtl.compare(rows, **wind.fit, methods=["single", "jgda"], seeds=2)
            >>> len(comparison.errors("jgda")), len(comparison.errors("jgda")[0])
            (4, 2)
        """
        # The log suppresses warnings that `compare` has already emitted.
        predictors = (
            trial.model.get_predictor(unknown="null").with_log()
            for trial in self.get_trials(method)
        )
        outputs = [predictor.predict_frame(self.held_out).to_numpy() for predictor in predictors]
        predictions = self._split_by_task(list(np.moveaxis(np.array(outputs), -1, 0)))
        return [
            predicted - actual
            for predicted, actual in zip(predictions, self.get_actual_values(), strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return all tables, the methods' settings and the trials' epochs as built-in types."""
        return {
            "methods": {
                method: self.get_trials(method)[0].model.method.to_dict() for method in self.methods
            },
            "tasks": self.summary().to_dicts(),
            "tests": self.tests().to_dicts() if BASELINE_METHOD in self.methods else [],
            "trials": [
                {
                    "method": trial.method,
                    "seed": trial.model.training.seed,
                    "seconds": trial.seconds,
                    "tasks": trial.scores.to_dicts(),
                    "epochs": [asdict(epoch) for epoch in trial.model.training.history],
                }
                for trial in self.trials
            ],
        }

    def __repr__(self) -> str:
        table = self.summary().select(*_KEY_COLUMNS, "test_rmse", "test_rmse_sd", "seconds")
        return f"Comparison of {len(self.trials)} fits\n{table}"

    @cached_property
    def _row_indices_by_unit(self) -> list[list[int]]:
        keys = self.held_out.select(
            row=pl.int_range(pl.len()), unit=self.schema.roles.unit_expression
        )
        row_indices = dict(keys.group_by("unit").agg("row").rows())
        return [row_indices.get(unit, []) for unit in self.schema.units]

    def _split_by_task(self, target_values: Sequence[Float64Array]) -> list[Float64Array]:
        """Split each target's array by unit, along its last axis of held-out rows."""
        masked = [np.where(np.isfinite(values), values, np.nan) for values in target_values]
        return [values[..., rows] for rows in self._row_indices_by_unit for values in masked]
