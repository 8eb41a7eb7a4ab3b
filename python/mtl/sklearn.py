"""`mtl.fit` as a scikit-learn regressor."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.argument_validation import to_list
from mtl.errors import MtlError, require_extra
from mtl.tabular.frames import as_table, find_column, select_column
from mtl.tabular.model import fit
from mtl.tabular.prediction import PredictOptions
from mtl.tabular.schema import Bounds, Objective, TrainerConfig, resolve_method

with require_extra("sklearn"):
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils import check_array, check_consistent_length, check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["FuzzyRegressor"]

type ColumnKey = str | int

# Pickles of 0.1.0 lack these attributes, and that release fitted only the objective "normal".
_PICKLE_DEFAULTS = {"real_values": None, "objective": "normal"}
_RENAMED_ATTRIBUTES = {"_flat": "_is_single_output", "_typed_labels": "_category_indices"}


class FuzzyRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """One fuzzy rule base for all outputs and units. The rows of `X` must be in time order.

    A column of `X` is identified by its name or its index.

    Args:
        method: The trainer; see `mtl.fit`.
        rules: The number of rules of method `"auto"`. By default, the fit selects it.
        by: The column of unit labels.
        circular: The periodic columns, with their periods; see `mtl.fit`.
        categorical: The columns whose values are labels.
        null_values: The values that mean "missing"; see `mtl.fit`.
        real_values: The values that are valid although they look like sentinels.
        bounds: The `(low, high)` limits of the targets.
        objective: `"mean"` or `"normal"`; see `mtl.fit`.
        unknown: Whether an unknown unit or level is an `"error"`, or is predicted as the `"fleet"`.
        missing: Whether a missing or out-of-range value is an `"error"`, or is imputed (`"infer"`).
        random_state: The seed, or a generator to draw it from.

    Attributes:
        model_: The fitted `mtl.Model`, for its rules, explanations and intervals.

    Example:
        >>> import numpy as np
        >>> from mtl.sklearn import FuzzyRegressor
        >>> X = np.linspace(0, 6, 300).reshape(-1, 1)
        >>> regressor = FuzzyRegressor(rules=4).fit(X, np.sin(X[:, 0]))
        >>> regressor.model_.features
        ('x0',)
    """

    def __init__(
        self,
        method: str | TrainerConfig = "auto",
        *,
        rules: int | None = None,
        by: ColumnKey | None = None,
        circular: Mapping[ColumnKey, float] | Sequence[ColumnKey] | None = None,
        categorical: Sequence[ColumnKey] | None = None,
        null_values: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
        real_values: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
        bounds: Bounds | None = None,
        objective: Objective = "mean",
        unknown: Literal["error", "fleet"] = "error",
        missing: Literal["error", "infer"] = "error",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.method = method
        self.rules = rules
        self.by = by
        self.circular = circular
        self.categorical = categorical
        self.null_values = null_values
        self.real_values = real_values
        self.bounds = bounds
        self.objective = objective
        self.unknown = unknown
        self.missing = missing
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Args:
            X: An array, or a pandas or Polars table, of shape (rows, features).
            y: The targets, of shape (rows,) or (rows, outputs), without missing values.
            sample_weight: A non-negative weight for each row.

        Returns:
            This estimator.

        Raises:
            ValueError: If `X`, `y`, `sample_weight` or a parameter is invalid.

        Example:
            >>> from mtl.sklearn import FuzzyRegressor
            >>> X, y = [[x / 10] for x in range(100)], [x / 5 for x in range(100)]
            >>> FuzzyRegressor(rules=2).fit(X, y).n_features_in_
            1
        """
        validate_data(self, X, y, skip_check_array=True)
        self._category_indices = [
            index
            for index, dtype in enumerate(getattr(X, "dtypes", ()))
            if str(dtype) == "category"
        ]
        features = self._to_frame(X, reset=True)
        target_values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        check_consistent_length(range(features.height), target_values)
        targets = _get_target_names(y, target_values, features.columns)
        by = None if self.by is None else self._resolve_column(self.by)
        circular: Any = [self._resolve_column(key) for key in to_list(self.circular)]
        if isinstance(self.circular, Mapping):
            circular = dict(zip(circular, self.circular.values(), strict=True))
        seed: Any = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        table = features.hstack(pl.DataFrame(target_values, schema=targets, orient="row"))
        weight_column = None
        if sample_weight is not None:
            weight_column = "sample_weight"
            while weight_column in table.columns:
                weight_column += "_"
            weights = _check_sample_weight(sample_weight, table.height)
            table = table.with_columns(pl.Series(weight_column, weights))
        model = fit(
            table,
            targets,
            by=by,
            features=[name for name in features.columns if name != by],
            circular=circular,
            categorical=[self._resolve_column(key) for key in to_list(self.categorical)],
            null_values=self.null_values,
            real_values=self.real_values,
            bounds=self.bounds,
            objective=self.objective,
            weight=weight_column,
            method=self._get_trainer_config(),
            seed=seed,
        )
        # Raise here, and not in `predict`, if the model does not support the options.
        model.get_predictor(**self._get_predict_options())
        self.model_, self._is_single_output = model, target_values.ndim == 1
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Predict the targets.

        Args:
            X: The same columns as in `fit`.

        Returns:
            An array of shape (rows,) or (rows, outputs), like `y` in `fit`.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` has other columns, or a value that is missing, out of range or
                unknown, unless `missing` or `unknown` allows it.

        Example:
            >>> from mtl.sklearn import FuzzyRegressor
            >>> X, y = [[x / 10] for x in range(100)], [x / 5 for x in range(100)]
            >>> FuzzyRegressor(rules=2).fit(X, y).predict([[4.0]]).round()
            array([8.])
        """
        check_is_fitted(self, "model_")
        predictor = self.model_.get_predictor(**self._get_predict_options()).with_log()
        predictions = predictor.predict_frame(self._to_frame(X, reset=False)).to_numpy()
        if len(null_row_indices := np.flatnonzero(np.isnan(predictions).any(axis=1))):
            raise MtlError(
                f"row {null_row_indices[0]} of X lacks its unit, or has a value that is "
                'missing or out of range. To impute such values, set missing="infer"'
            )
        predictor.emit_warnings()
        return np.array(predictions[:, 0] if self._is_single_output else predictions)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = self.missing == "infer"
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()}
        if "model_" in state:
            state.setdefault("_category_indices", [])
        super().__setstate__(_PICKLE_DEFAULTS | state)

    def _get_trainer_config(self) -> TrainerConfig:
        config = resolve_method(self.method)
        if self.rules is None:
            return config
        if "rules" not in (settings := config.to_dict()):
            raise MtlError(
                f'rules={self.rules!r} requires method "auto", got {config.title}. '
                "Pass mtl.Descent(specific_rules=...)"
            )
        return type(config)(**settings | {"rules": self.rules})

    def _get_predict_options(self) -> PredictOptions:
        for name, alternative in (("unknown", "fleet"), ("missing", "infer")):
            if (value := getattr(self, name)) not in ("error", alternative):
                raise MtlError(f'{name} must be "error" or "{alternative}", got {value!r}')
        return {"unknown": self.unknown, "missing": "infer" if self.missing == "infer" else "null"}

    def _get_column_names(self) -> list[str]:
        default_names = (f"x{index}" for index in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", default_names))

    def _resolve_column(self, key: ColumnKey) -> str:
        names = self._get_column_names()
        if not isinstance(key, Integral):
            return find_column(str(key), names)
        if not -len(names) <= int(key) < len(names):
            raise MtlError(f"column index {key} is out of range: X has {len(names)} columns")
        return names[key]

    def _to_frame(self, X: Any, reset: bool) -> pl.DataFrame:
        """Return `X` with named columns, and validate that all but the labels are numeric."""
        check_options = {"dtype": np.float64, "ensure_all_finite": self.missing != "infer"}
        label_keys = [*to_list(self.by), *to_list(self.categorical), *self._category_indices]
        if not label_keys:
            values = validate_data(self, X, reset=reset, **check_options)
            return pl.DataFrame(values, schema=self._get_column_names(), orient="row")
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            table = as_table(X).collect()[:, -self.n_features_in_ :]
        else:
            cells = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False)
            columns = {
                str(index): column.tolist() if column.dtype == object else column
                for index, column in enumerate(cells.T)
            }
            table = as_table(columns).collect()
        table.columns = self._get_column_names()
        label_columns = set(map(self._resolve_column, label_keys))
        if numeric_columns := [name for name in table.columns if name not in label_columns]:
            numeric_table = table.select(map(select_column, numeric_columns))
            values = check_array(numeric_table, input_name="X", **check_options)
            table = table.with_columns(pl.DataFrame(values, schema=numeric_columns, orient="row"))
        return table


def _check_sample_weight(sample_weight: Any, row_count: int) -> NDArray[np.float64]:
    if isinstance(sample_weight, Real):
        sample_weight = np.full(row_count, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (row_count,):
        raise MtlError(f"sample_weight must have shape ({row_count},), got {weights.shape}")
    if not weights.any():
        raise MtlError("every sample_weight is zero, expected at least one positive weight")
    return np.array(weights)


def _get_target_names(
    y: Any, target_values: NDArray[np.float64], feature_names: Sequence[str]
) -> list[str]:
    """Return the column names of `y`, or default names if they are absent or not unique."""
    y_names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    if target_values.ndim == 1:
        default_names = ["y"]
    else:
        default_names = [f"y{index}" for index in range(target_values.shape[1])]
    names = y_names if all(name and isinstance(name, str) for name in y_names) else default_names
    while len({*names, *feature_names}) < len(names) + len(feature_names):
        names = default_names = [f"{name}_" for name in default_names]
    return names
