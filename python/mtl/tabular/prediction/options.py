"""The prediction options, and their validation against a model."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from mtl.argument_validation import check_keywords
from mtl.errors import MtlError
from mtl.tabular.frames import find_column
from mtl.tabular.prediction.quantile_levels import check_interval, check_quantiles
from mtl.tabular.schema import FittedModel, PredictionMode


class PredictOptions(TypedDict, total=False):
    """The keyword arguments of every method that predicts; see `Model`."""

    unknown: Literal["error", "null", "fleet"]
    missing: Literal["null", "infer"] | Sequence[str]
    baseline: Literal["unit", "fleet"] | None
    quantiles: float | Sequence[float] | None
    neighbours: bool


def resolve_mode(
    model: FittedModel, interval: Any, options: PredictOptions, *, forecast: bool
) -> PredictionMode:
    """Validate `interval` and `options` for `model`, and return them in the core's form."""
    check_keywords(options, PredictOptions)
    unknown = _check_choice("unknown", options.get("unknown"), ("error", "null", "fleet"))
    impute = _resolve_imputed_features(options.get("missing"), model.schema.roles.features)
    baseline = _check_choice("baseline", options.get("baseline"), ("unit", "fleet"))
    if "fleet" in (unknown, baseline) and not model.training.method.has_fleet:
        raise MtlError(
            f'{"unknown" if unknown == "fleet" else "baseline"}="fleet" requires a model fitted '
            'with method "auto" (mtl.Auto), got a Descent model, which has no fleet-level function'
        )
    if impute and (time_config := model.schema.time_config):
        # An EWMA may be imputed if its source feature may be. A calendar feature never is.
        sources = time_config.source_features
        impute = (*impute, *(source is not None and impute[source] for source in sources))
    mode = PredictionMode(
        use_fleet=baseline == "fleet",
        unknown_as_fleet=unknown == "fleet",
        impute=impute,
        interval=check_interval(interval),
        quantiles=check_quantiles(options.get("quantiles")),
    )
    if (neighbours := options.get("neighbours") or False) not in (True, False):
        raise MtlError(f"neighbours must be True or False, got {neighbours!r}")
    if neighbours and forecast:
        raise MtlError(
            "forecast does not accept neighbours=True, because no unit's future target is known. "
            "Omit neighbours"
        )
    if neighbours or forecast:
        mode = mode._replace(correction="past" if forecast else "neighbours")
        _check_correction(model, mode)
    return mode


def get_unknown_label_hint(model: FittedModel, options: PredictOptions) -> str | None:
    """Return the remedy for an unknown label, or None if `options` do not make it an error."""
    if options.get("unknown") not in (None, "error"):
        return None
    hint = 'Pass unknown="null" (--unknown null) to return null for such rows'
    if model.training.method.has_fleet:
        hint += ', or "fleet" to predict for a typical one; adapt adds a new unit'
    return hint


def _check_correction(model: FittedModel, mode: PredictionMode) -> None:
    """Raise MtlError if `model` does not support `mode.correction`."""
    name = "neighbours" if mode.correction == "neighbours" else "forecast"
    if mode.use_fleet:
        raise MtlError(
            f'{name} corrects the prediction of each unit, so baseline must be "unit", got "fleet"'
        )
    if mode.correction == "neighbours" and model.schema.by is None:
        raise MtlError(
            "neighbours requires a model of several units, got one with by=None. "
            "Refit it with by= (--by)"
        )
    if not model.schema.time:
        raise MtlError(
            f"{name} requires a model with a time column, got one with time=None. "
            "Refit it with time= (--time)"
        )
    if model.core.get_sampling_interval() is None:
        raise MtlError(
            f"{name} requires the autocorrelation of the residuals, which this model lacks. Pass "
            "rows to update, or refit it with datetimes or a single counter as its time"
        )


def _resolve_imputed_features(missing: Any, features: Sequence[str]) -> tuple[bool, ...]:
    if isinstance(missing, list | tuple | set | frozenset):
        names = {find_column(name, features, "the model's features") for name in missing}
        return tuple(feature in names for feature in features) if names else ()
    if missing is not None and not (isinstance(missing, str) and missing in ("null", "infer")):
        raise MtlError(
            f"missing must be one of null, infer, or a list of features to impute, got {missing!r}"
        )
    return (True,) * len(features) if missing == "infer" else ()


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return `value`, or the first of `choices` if it is None."""
    if value is not None and value not in choices:
        raise MtlError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value or choices[0]
