"""The public `Model`, with `fit` and `load`.

Training, metrics and inspection are imported lazily, to keep the start-up of prediction fast.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from mtl import model_file
from mtl.argument_validation import check_integer
from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.model_file import Arrays
from mtl.tabular.frames import ProgressCallback, as_table, get_numeric_sentinels
from mtl.tabular.io import ReadOptions
from mtl.tabular.prediction import PredictOptions, Predictor
from mtl.tabular.preprocessing import (
    ColumnArguments,
    ColumnNames,
    ReadingArguments,
    TrainingSet,
    apply_reading_options,
    get_training_period,
    prepare_training_set,
    to_rowwise_model,
    warn_label_collisions,
)
from mtl.tabular.schema import FittedModel, NativeAdapter, TrainerConfig, resolve_method
from mtl.tabular.serialization import FORMAT_VERSION, from_header, to_header

if TYPE_CHECKING:
    # Annotations quote these names, because `inspect.signature` evaluates annotations.
    from mtl.tabular.inspection import RuleBase, Summary

_MAX_CACHED_PREDICTORS = 16


class Model(FittedModel):
    """One rule base for all units and targets, from `mtl.fit` or `mtl.load`. It is immutable.

    The methods that predict accept these options as keyword arguments:

    - `unknown`: for a unit or category level that is not in the model, raise an `"error"`, return
      `"null"`, or predict for a typical one of the `"fleet"`.
    - `missing`: for a null, infinite or out-of-range feature value, return `"null"`, or impute the
      value with `"infer"`. A list names the only features that may be imputed.
    - `baseline`: `"fleet"` predicts for a typical unit, regardless of the row's `"unit"`.
    - `quantiles`: probabilities such as `[0.1, 0.9]` add the predictive quantiles `<target>_q10`
      and `<target>_q90`.
    - `neighbours`: `True` corrects each prediction with the residuals of the other units at the
      same timestamp. The row's own target is never used.

    Attributes:
        training: The seed, objective, row counts and selected settings of the fit.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
        >>> model.predict(wind.test, quantiles=[0.1, 0.9], missing="infer").columns
        ['power_pred', 'power_q10', 'power_q90']
    """

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the predicted columns."""
        return self.schema.targets

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the feature columns, in the order that `predict_array` expects."""
        return self.schema.roles.features

    @property
    def by(self) -> str | None:
        """The name of the unit column, or None for a model of one unit."""
        return self.schema.by

    @property
    def units(self) -> tuple[str, ...]:
        """The unit labels."""
        return self.schema.units

    @property
    def method(self) -> TrainerConfig:
        """The trainer's configuration: an `Auto` or a `Descent`."""
        return self.training.method

    @property
    def period(self) -> tuple[Any, Any] | None:
        """The first and the last timestamp of the training rows, or None if there are none."""
        return get_training_period(self)

    def get_predictor(
        self, interval: float | None = None, **options: Unpack[PredictOptions]
    ) -> Predictor:
        """Return the cached `Predictor` for these options. For use within the package."""
        cache = self._predictor_cache
        key = (interval, *options.items()) if options else interval
        try:
            return cache[key]
        except KeyError, TypeError:
            pass
        predictor = Predictor.from_options(self, interval, options)
        # Validation is slower than predicting one row. Options that contain a list are unhashable.
        if len(cache) < _MAX_CACHED_PREDICTORS:
            with suppress(TypeError):
                cache[key] = predictor
        return predictor

    @cached_property
    def _predictor_cache(self) -> dict[object, Predictor]:
        return {}

    def predict(
        self, frame: Any, interval: float | None = None, **options: Unpack[PredictOptions]
    ) -> pl.DataFrame:
        """Predict the targets for each row of a table.

        Args:
            frame: A Polars DataFrame or LazyFrame, a pandas or Arrow table, or a dict of columns.
            interval: The coverage of prediction intervals, such as 0.9, or None for no intervals.
            **options: The prediction options; see `Model`.

        Returns:
            A Float64 column `<target>_pred` for each target, in the order of the rows. With
            `interval`, `<target>_lower` and `<target>_upper` follow each.

        Raises:
            MtlError: If an option is invalid, a required column is missing or not numeric, or a
                label is unknown and `unknown` is `"error"`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.predict(wind.test, interval=0.9).columns
            ['power_pred', 'power_lower', 'power_upper']
        """
        return self.get_predictor(interval, **options).predict_frame(frame)

    def forecast(
        self, frame: Any, interval: float | None = None, **options: Unpack[PredictOptions]
    ) -> pl.DataFrame:
        """Predict rows after the model's `period`, corrected by its most recent residuals.

        Intervals widen with the forecast horizon.

        Args:
            frame: A table with the features, unit and time of the future rows.
            interval: The coverage of prediction intervals, such as 0.9, or None for no intervals.
            **options: The prediction options, except `neighbours` and `baseline`; see `Model`.

        Returns:
            The columns of `predict`.

        Raises:
            MtlError: If the model was fitted without `time`, and in the same cases as `predict`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.forecast(wind.test.drop("power").head(24)).shape
            (24, 1)
        """
        return Predictor.from_options(self, interval, options, forecast=True).predict_frame(frame)

    def expr(self, interval: float | None = None, **options: Unpack[PredictOptions]) -> pl.Expr:
        """Return the predictions as a Polars expression.

        Columns must be named exactly as in `features` and `by`. If the model has time features,
        Polars passes it whole columns and pushes no filter past it.

        Args:
            interval: The coverage of prediction intervals, such as 0.9, or None for no intervals.
            **options: The prediction options; see `Model`. Here `unknown` defaults to `"null"`,
                because Polars may evaluate an expression on rows that a later filter removes.

        Returns:
            The column of `predict`, or a struct of them if there are several.

        Raises:
            MtlError: If an option is invalid.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> wind.test.lazy().with_columns(model.expr()).collect().columns[-1]
            'power_pred'
        """
        options.setdefault("unknown", "null")
        predictor = self.get_predictor(interval, **options)
        return predictor.to_expression(predictor.input_columns)

    def predict_array(
        self,
        x: ArrayLike,
        unit: str | int | Sequence[str | int] | ArrayLike | None = None,
        *,
        interval: float | None = None,
        **options: Unpack[PredictOptions],
    ) -> NDArray[np.floating[Any]]:
        """Predict the targets for a NumPy array.

        Args:
            x: Raw feature values of shape (rows, features), in the order of `features`. A category
                is the index of its level, and NaN is a missing value.
            unit: One unit label, or one label per row. Optional for a model of one unit.
            interval: The coverage of prediction intervals, such as 0.9, or None for no intervals.
            **options: The prediction options, except `neighbours`; see `Model`.

        Returns:
            An array of shape (rows, outputs) with the columns of `predict`, and NaN for null. It is
            float32 if `x` is, and otherwise float64.

        Raises:
            MtlError: If `x` or `unit` has the wrong shape or type, a label is unknown, or the model
                has time features.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> x = wind.test.select(model.features).head(5).to_numpy()
            >>> model.predict_array(x, unit="R80711").shape
            (5, 1)
        """
        return self.get_predictor(interval, **options).predict_array(x, unit)

    def evaluate(
        self,
        frame: Any,
        every: str | None = None,
        *,
        per: str | timedelta | None = None,
        interval: float | None = None,
        **options: Unpack[PredictOptions],
    ) -> pl.DataFrame:
        """Score the predictions against the targets of a table.

        Args:
            frame: A table with the features and targets. A LazyFrame is read in batches.
            every: A period length such as `"6h"`, `"1w"` or `"1mo"`, to score each period
                separately.
            per: The time unit of a target that is a rate. It turns the sums into integrals: with
                `"1h"`, kW become kWh.
            interval: The coverage of the prediction intervals to score.
            **options: The prediction options; see `Model`.

        Returns:
            One row per task, or with `every` per task and `period`, with the columns `unit`,
            `target`, `rows`, `rmse`, `mae`, `r2` and `bias` (the mean of predicted minus actual).
            `interval` adds the observed `coverage`, and `quantiles` the mean `pinball` loss.
            `every` or `per` adds the sums `actual` and `predicted`, their `ratio`, and `relative`:
            that ratio divided by the median ratio of the other units.

        Raises:
            MtlError: If no row can be scored, `every` or `per` is invalid or the table has no
                datetimes for it, and in the same cases as `predict`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.evaluate(wind.test).columns
            ['unit', 'target', 'rows', 'rmse', 'mae', 'r2', 'bias']
        """
        from mtl.tabular.metrics import evaluate_table

        return evaluate_table(self.get_predictor(interval, **options), as_table(frame), every, per)

    def events(
        self,
        frame: Any,
        per: str | timedelta | None = None,
        *,
        since: str | date | None = None,
        **options: Unpack[PredictOptions],
    ) -> pl.DataFrame:
        """List each unit's stops, anomalous intervals, level shifts and data gaps.

        Args:
            frame: A table with the features, targets and datetimes.
            per: The time unit of a target that is a rate: with `"1h"`, kW become kWh.
            since: Return only the events that end after this time. The earlier rows are still used
                as the reference.
            **options: The prediction options, except `quantiles`; see `Model`.

        Returns:
            One row per event. Its `kind` is `stopped`, `low`, `high`, `shift` or `no data`, and it
            covers the half-open interval from `start` to `end`. `expected`, `actual` and their
            difference `shortfall` are sums over its `rows`, which belong to no other event.
            `margin` is the half-width of the shortfall's 95% confidence interval.

        Raises:
            MtlError: If the model was not fitted by `Auto` with `objective="normal"`, or the table
                has no datetimes.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> "stopped" in model.events(wind.test, per="1h")["kind"]
            True
        """
        from mtl.tabular.events import list_events

        _check_no_uncertainty_options("events", options)
        return list_events(self, as_table(frame), per, since, options)

    def summary(self, rules: int = 6, *, unit: object = None) -> "Summary":  # noqa: UP037
        """Fit a surrogate of a few rules that can be read and evaluated by hand.

        Args:
            rules: The maximum number of rules per target, from 1 to 32.
            unit: The label of one unit to fit the rules to. By default they describe the fleet,
                with a correction for each unit.

        Returns:
            A `Summary`, which reports its fidelity to this model.

        Raises:
            MtlError: If `rules` is out of range, or `unit` is unknown.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.summary(rules=4).fidelity > 0.9
            True
        """
        from mtl.tabular.inspection import summarise_model

        return summarise_model(self, self.rule_base(), rules, unit)

    def rules(self, unit: object = None) -> pl.DataFrame:
        """Return the exact parameters in the units of the table.

        These rules overlap and offset each other, so `summary` is easier to read.

        Args:
            unit: The label of one unit, to return the rules with only its consequents.

        Returns:
            One row per rule and target. The columns `premise`, `log_weight` and `consequents` fully
            determine the predictions.

        Raises:
            MtlError: If `unit` is unknown.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> {"premise", "log_weight", "consequents"} <= set(model.rules("R80711").columns)
            True
        """
        from mtl.tabular.inspection import build_rule_table

        return build_rule_table(self.rule_base(), unit)

    def rule_base(self) -> "RuleBase":  # noqa: UP037
        """Return the parameters of `rules` as arrays.

        Returns:
            A `RuleBase`, whose `effects` has the target encoding of each categorical feature with
            over 32 levels.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.rule_base().effects
            {}
        """
        from mtl.tabular.inspection import RuleBase

        return RuleBase(to_rowwise_model(self).get_predictor(missing="infer").with_log())

    def explain(
        self,
        frame: Any,
        *,
        by: Literal["rule", "feature"] = "rule",
        leading: int | None = None,
        background: Any = None,
        **options: Unpack[PredictOptions],
    ) -> pl.DataFrame:
        """Decompose each prediction into additive contributions.

        Args:
            frame: A table with the features and the unit.
            by: `"rule"` for the contributions of the rules, or `"feature"` for Shapley values.
            leading: With `by="rule"`, the number of strongest rules to list, 5 by default.
            background: With `by="feature"`, a table of reference rows. By default, synthetic rows
                with the distribution of the training rows.
            **options: The prediction options, except `quantiles`; see `Model`.

        Returns:
            One row per input `row` and `target`, with its `prediction`. By feature, it has the
            unit's mean prediction over the background as `base`, and one Shapley value per feature.
            By rule, it has `rule_1`, `strength_1`, `contribution_1` and so on, which sum to the
            prediction with `others` and `clipping`. `novelty` is about 1 for typical training rows,
            and increases with the distance from them.

        Raises:
            MtlError: If `leading` or `background` does not match `by`, and in the same cases as
                `predict`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.explain(wind.test.head(3), by="feature").columns[:4]
            ['row', 'target', 'prediction', 'base']
        """
        from mtl.tabular.inspection import build_explanation_query

        _check_no_uncertainty_options("explain", options)
        table, predictor = as_table(frame), self.get_predictor(None, **options).with_log()
        query = build_explanation_query(predictor, table, by, leading, background)
        explanations = table.collect(query)
        predictor.emit_warnings()
        return explanations

    def reading(self, **options: Unpack[ReadingArguments]) -> Model:
        """Return this model with other options for parsing tables.

        Args:
            **options: `time`, `day_first`, `time_format` and `time_zone` replace the values that
                `mtl.fit` received, and `null_values` and `real_values` extend them. `header_line`,
                `column_names` and `pivot` are options of `mtl.read` for `Model.read`.

        Returns:
            A model with the same parameters.

        Raises:
            MtlError: If an option is invalid, or names a column that is not in the model.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> row = wind.test.head(1).with_columns(temperature=99.0)
            >>> model.reading(null_values={"temperature": 99}).predict(row).item() is None
            True
        """
        schema, core = apply_reading_options(self.schema, options), self.core
        if schema != self.schema:
            core = core.with_sentinels(
                get_numeric_sentinels(schema.null_values), NativeAdapter(schema).real_values
            )
        return Model(schema, core, self.training, self.time_state)

    def read(
        self, paths: PathLike | Iterable[PathLike], **options: Unpack[ReadOptions]
    ) -> pl.LazyFrame:
        """Read files as the commands do: with labels as text, and the model's file layout.

        Args:
            paths: A file, directory or glob pattern, or several.
            **options: The options of `mtl.read`, which override the stored ones.

        Returns:
            The rows of all files.

        Raises:
            MtlError: In the same cases as `mtl.read`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> wind.test.head(3).write_csv("scada.csv")
            >>> model.read("scada.csv").collect().height
            3
        """
        return self.schema.roles.open_files(paths, options).to_lazy_frame()

    def adapt(self, frame: Any, *, replace: bool = False, weight: str | None = None) -> Model:
        """Add new units from their rows, without changing the predictions of other units.

        Args:
            frame: A table with the features and targets of the units. A few rows are enough.
            replace: Whether to refit the units that are already in the model. By default, their
                rows are ignored.
            weight: The column of row weights. By default, the one that `mtl.fit` received.

        Returns:
            A new model.

        Raises:
            MtlError: If the model was not fitted by `Auto`, a category level is unknown, or a new
                unit has no valid row.

        Example:
            >>> import polars as pl
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> new_rows = wind.test.head(50).with_columns(turbine=pl.lit("T5"))
            >>> model.adapt(new_rows).units[-1]
            'T5'
        """
        from mtl.tabular.training import adapt_model

        return adapt_model(self, as_table(frame), replace, weight)

    def update(self, frame: Any, *, weight: str | None = None) -> Model:
        """Learn from later rows, without needing the earlier ones.

        The EWMA states advance, the consequents are refitted with exponential forgetting, new units
        are added, and the intervals are recalibrated. Outages, and rows up to a unit's last seen
        timestamp, are excluded with a warning.

        Args:
            frame: A table with the features, targets, unit and time.
            weight: The column of row weights. By default, the one that `mtl.fit` received.

        Returns:
            A new model.

        Raises:
            MtlError: If the model was not fitted by `Auto`, or was fitted without `time`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.update(wind.test.head(24)).period[1] > model.period[1]
            True
        """
        from mtl.tabular.training import update_model

        return update_model(self, as_table(frame), weight)

    def arrays(self) -> Arrays:
        """Return a copy of the parameters.

        Returns:
            The arrays of the model file, by name.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.arrays()["network.centres"].ndim
            2
        """
        return self.core.to_arrays() | (self.time_state.to_arrays() if self.time_state else {})

    def save(self, path: PathLike) -> None:
        """Write the model atomically to one safetensors file, which `mtl.load` opens.

        Args:
            path: The output file. An existing file is replaced.

        Raises:
            MtlError: If `path` is not writable.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.save("farm.mtl")
        """
        model_file.write_model_file(path, "tabular", FORMAT_VERSION, to_header(self), self.arrays())

    def export(
        self,
        path: PathLike,
        *,
        table: str | None = None,
        schema: str | None = None,
        dialect: Literal["duckdb", "postgres", "sqlite"] | None = None,
        unknown: Literal["null", "fleet"] = "null",
        baseline: Literal["unit", "fleet"] | None = None,
    ) -> None:
        """Write `predict` as an ONNX graph or an SQL query.

        The graph has one input per feature and for the unit, and the outputs `<target>_pred`. The
        query selects the columns of `table`, followed by `<target>_pred`.

        Args:
            path: The output file, whose name ends in `.onnx` or `.sql`.
            table: The table that the query reads. Required for SQL.
            schema: The database schema of `table`.
            dialect: The database to optimize the query for. By default, it runs on DuckDB,
                PostgreSQL and SQLite.
            unknown: The prediction for an unknown label; see `Model`.
            baseline: Whether to predict for the unit or for the fleet; see `Model`.

        Raises:
            MtlError: If the model has time features, an argument does not apply to the format,
                `path` is not writable, or the `onnx` or `sql` extra is not installed.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.export("farm.sql", table="scada", dialect="duckdb")
        """
        from mtl.tabular.export import export_model

        export_model(
            self.get_predictor(unknown=unknown, baseline=baseline), path, table, schema, dialect
        )

    def __repr__(self) -> str:
        from mtl.tabular.inspection import format_model_text

        return format_model_text(self.rule_base(), self.training, self.period)

    def _repr_html_(self) -> str:
        from mtl.tabular.inspection import format_model_html

        return format_model_html(self.rule_base(), self.training, self.period, self.summary())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (json.dumps(to_header(self)), self.arrays(), FORMAT_VERSION)


def _check_no_uncertainty_options(method_name: str, options: Mapping[str, object]) -> None:
    for name in ("interval", "quantiles"):
        if options.get(name) is not None:
            raise MtlError(f"{method_name} does not accept {name}, got {options[name]!r}. Omit it")


def _to_model(fitted: FittedModel) -> Model:
    return Model(fitted.schema, fitted.core, fitted.training, fitted.time_state)


# Stored pickles refer to this function by its module and name, and those of 0.1.0 omit `version`.
def _unpickle(header: str, arrays: Arrays, version: int = 1) -> Model:
    return _to_model(from_header(header, arrays, version))


def fit(
    frame: Any,
    target: ColumnNames,
    by: str | None = None,
    features: ColumnNames | None = None,
    *,
    method: str | TrainerConfig = "auto",
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **column_arguments: Unpack[ColumnArguments],
) -> Model:
    """Fit one rule base to all units and targets of a table.

    Args:
        frame: A Polars DataFrame or LazyFrame, a pandas or Arrow table, or a dict of columns.
            Rows that lack the unit, the time or every feature are dropped. A null target
            excludes the row from that task only.
        target: The column to predict, or a list of them.
        by: The column of unit labels. Without it, there is one unit.
        features: The columns to predict from. By default, the numeric and boolean columns,
            except row identifiers.
        method: `"auto"`, `"jgda"`, `"jgda-fixed"`, `"single"`, the name of a surgery method, or
            an instance of `Auto` or `Descent`.
        seed: The random seed. The same data, settings and seed give the same model.
        progress: A function that is called periodically with the completed fraction of the
            work.
        **column_arguments: The arguments below.

    Keyword Args:
        circular: The periodic features with their periods, such as `{"direction": 360}`, or only
            their names for a period of 360.
        categorical: The numeric features whose values are labels. Text features are always
            categorical.
        time: One or more columns that order the rows. By default, the row order is used.
        day_first: Whether 01/02/2024 is in February, if the dates are ambiguous.
        time_format: The format of the time column, such as `"%y/%m/%d %H:%M"`.
        time_zone: The time zone of timestamps without a UTC offset, and of calendar periods.
        null_values: The numbers or strings that mean "missing", in this and every later call. Those
            in a dict, such as `{"gust": 99}`, apply only to the named columns.
        real_values: The numbers that are valid although they look like sentinels, in the same forms
            as `null_values`.
        bounds: The `(low, high)` limits of the target, or a dict of them by target. An end of None
            is unbounded. By default, a floor or ceiling is inferred from the values.
        objective: `"mean"` predicts the conditional mean, so that predictions sum to the total.
            `"normal"` predicts fault-free operation, and excludes downtime and spikes.
        weight: A column of non-negative row weights. Only their ratios matter.
        memory: Whether to add exponentially weighted moving averages of the features, at several
            half-lives.
        calendar: Whether to add the time of day, week and year. A country code such as `"US"` or
            `"DE-BY"` also adds its holidays.

    Returns:
        The fitted model.

    Raises:
        MtlError: If an argument or a column is invalid, a column contains an undeclared
            sentinel such as -999, or the fit would exceed a size limit or the available memory.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> model = mtl.fit(wind.train, "power", by="turbine", circular=["wind_direction"])
        >>> model.units
        ('R80711', 'R80721', 'R80736', 'R80790')
    """
    config = resolve_method(method)
    training_set = prepare_training_set(frame, target, by=by, features=features, **column_arguments)
    training_set.emit_warnings()
    return fit_training_set(training_set, config, seed, progress)


def fit_training_set(
    training_set: TrainingSet,
    method: TrainerConfig,
    seed: int,
    progress: ProgressCallback | None = None,
) -> Model:
    """Fit a model to a validated `training_set`; see `fit`."""
    from mtl.tabular.training import train_model

    fitted = train_model(method, training_set, check_integer("seed", seed, 0, 2**64 - 1), progress)
    warn_label_collisions(fitted.schema)
    if progress is not None:
        progress(1.0)
    return _to_model(fitted)


def load(path: PathLike) -> Model:
    """Open a model file of this or any earlier release.

    Args:
        path: A file that `Model.save` or `mtl fit --out` wrote.

    Returns:
        The model.

    Raises:
        MtlError: If the file is missing or damaged, contains an image model, or has a newer
            format version.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
        >>> model.save("farm.mtl")
        >>> mtl.load("farm.mtl").targets
        ('power',)
    """
    header, arrays = model_file.read_model_file(path, "tabular", FORMAT_VERSION)
    try:
        return _unpickle(json.dumps(header), arrays, header["version"])
    except MtlError as error:
        raise MtlError(
            f"{os.fspath(path)} is damaged: {error}. {model_file.DAMAGED_FILE_HINT}"
        ) from error
