"""`mtl.compare`: one fit and evaluation for each method and seed."""

import time
from collections.abc import Iterable, Mapping
from copy import replace
from itertools import product
from typing import Any, Unpack

import polars as pl

from mtl.argument_validation import check_integer, to_list
from mtl.errors import MtlError, emit_warning
from mtl.tabular.frames import ProgressCallback, Table, as_table
from mtl.tabular.model import fit_training_set
from mtl.tabular.model_selection.comparison import Comparison, ComparisonTrial
from mtl.tabular.model_selection.splits import Split, mask_unusable_targets, split_by_time
from mtl.tabular.preprocessing import (
    TIME_KEY_COLUMN,
    ColumnNames,
    RoleArguments,
    build_training_set,
    prepare_training_set,
)
from mtl.tabular.schema import (
    METHODS,
    WEIGHT_COLUMN,
    TrainerConfig,
    format_exclusions,
    resolve_method,
)

type Methods = str | Iterable[str] | Mapping[str, str | TrainerConfig]


def compare(
    frame: Any,
    target: ColumnNames,
    *,
    test: Any = None,
    methods: Methods = METHODS,
    descent: Mapping[str, Any] | None = None,
    seeds: int = 5,
    progress: ProgressCallback | None = None,
    **roles: Unpack[RoleArguments],
) -> Comparison:
    """Fit each method with several seeds, and score all fits on the same held-out rows.

    Args:
        frame: The training table; see `mtl.fit`.
        target: The column to predict, or a list of them.
        test: The table to score on. By default, the last fifth of each unit's rows is held out.
        methods: The names of methods, or a dict from a label to a name, an `Auto` or a `Descent`.
            The one that is labelled `single` is the baseline of the tests.
        descent: Arguments of `mtl.Descent`, such as a preset's, for each method that is a name.
        seeds: The number of fits per method, with the seeds 0, 1, 2 and so on.
        progress: A function that is called periodically with the completed fraction.
        **roles: The arguments of `mtl.fit` that describe the columns, such as `by` and `time`.

    Returns:
        The fitted models and their scores.

    Raises:
        MtlError: If `methods` is empty or has an unknown name, `seeds` is not from 1 to 1,000, no
            held-out row can be scored, and in the same cases as `mtl.fit`.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> rows = wind.train.gather_every(50)
        >>> mtl.compare(rows, **wind.fit, methods=["single", "jgda"], seeds=1).methods
        ('single', 'jgda')
    """
    configs = resolve_methods(methods, descent)
    full_set = prepare_training_set(frame, target, **roles)
    full_set.emit_warnings()
    split = split_by_time(full_set) if test is None else Split(full_set, full_set, as_table(test))
    return compare_split(split, configs, seeds, progress)


def resolve_methods(
    methods: Methods, descent: Mapping[str, Any] | None = None
) -> dict[str, TrainerConfig]:
    """Return the configuration of each of `methods`, by label; see `compare`."""
    if not isinstance(methods, Mapping):
        names = to_list(methods)
        if not all(isinstance(name, str) for name in names):
            raise MtlError(
                f"methods must be names, got {methods!r}. Give a configuration a label, as in "
                'methods={"small": mtl.Auto(rules=8)}'
            )
        methods = {name: name for name in names}
    if not methods:
        raise MtlError(
            f"methods is empty, expected at least one method, such as {', '.join(METHODS)}"
        )
    overrides = descent or {}
    return {str(label): resolve_method(method, **overrides) for label, method in methods.items()}


def compare_split(
    split: Split,
    methods: Mapping[str, TrainerConfig],
    seeds: int,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Implement `compare` for a validated `split`."""
    runs = list(product(methods, range(check_integer("seeds", seeds, 1, 1000))))
    for config in methods.values():
        config.check_units(split.train.schema.units)
    test_rows, trials = _collect_test_rows(split), list[ComparisonTrial]()

    def report_progress(fraction: float) -> None:
        if progress is not None:
            progress((len(trials) + fraction) / len(runs))

    for label, seed in runs:
        start_time = time.perf_counter()
        model = fit_training_set(split.train, methods[label], seed, report_progress)
        seconds = time.perf_counter() - start_time
        train_result = replace(split, test=mask_unusable_targets(split.train)).score_model(model)
        test_result = replace(split, test=Table(test_rows.lazy())).score_model(model)
        causes = format_exclusions(test_result.unscored)
        if not test_result.scores["rows"].sum():
            raise MtlError(f"no held-out row can be scored:{causes}")
        if causes and not trials:
            emit_warning(f"some held-out rows were not scored:{causes}")
        scores = test_result.scores.select(
            "unit",
            "target",
            "rows",
            train_rmse=train_result.scores["rmse"],
            train_mae=train_result.scores["mae"],
            test_rmse="rmse",
            test_mae="mae",
        )
        trials.append(ComparisonTrial(label, model, seconds, scores))
    return Comparison(tuple(trials), test_rows)


def _collect_test_rows(split: Split) -> pl.DataFrame:
    """Return the cleaned test rows, in time order within each unit."""
    test = split.test
    if test.collect(test.frame.head(1)).is_empty():
        raise MtlError(
            "there are no held-out rows, expected at least one. Pass more rows of each unit"
        )
    if TIME_KEY_COLUMN not in test.dtypes:
        test_set = build_training_set(test, replace(split.train.roles, weight=None))
        test = mask_unusable_targets(test_set)
    roles = split.full.roles
    has_time_features = roles.memory or roles.calendar
    unused_columns = [WEIGHT_COLUMN] if has_time_features else [WEIGHT_COLUMN, TIME_KEY_COLUMN]
    return split.full.sort_by_time(test.collect()).drop(unused_columns, strict=False)
