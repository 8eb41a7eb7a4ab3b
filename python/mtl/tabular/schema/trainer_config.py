"""The configurations of the two trainers, and the method names that select them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

from mtl import _native
from mtl.argument_validation import check_integer, check_number
from mtl.errors import MtlError
from mtl.tabular.frames import format_label

_MAX_RULES = 512


class TrainerConfig:
    """The base class of `Auto` and `Descent`, whose fields are keys of the model file's header."""

    trainer: ClassVar[str]
    """The trainer's name in a model file."""
    has_fleet: ClassVar[bool]
    """Whether the trainer fits a fleet-level model, which unknown and new units require."""

    @property
    def title(self) -> str:
        """The trainer's display name."""
        return type(self).__name__

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that a model file stores."""
        return {name: value for name, value in vars(self).items() if name != "hyperparameters"}

    def check_units(self, units: Sequence[str]) -> None:
        """Raise MtlError if the settings are invalid for a table with these `units`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of 0.1.0 lack `hyperparameters`. Those of 0.2.0 have `recipe` in its place, with
        # ablation overrides under obsolete names, which a model file does not store either.
        settings = {name: value for name, value in state.items() if name != "recipe"}
        self.__init__(**settings)  # type: ignore[misc]

    def _check_booleans(self, *names: str) -> None:
        for name in names:
            if not isinstance(value := getattr(self, name), bool):
                raise MtlError(f"{name} must be True or False, got {value!r}")

    def _set_fields(self, **values: object) -> None:
        """Assign normalized `values` to fields of the frozen dataclass."""
        vars(self).update(values)


@dataclass(frozen=True)
class Auto(TrainerConfig):
    """The default trainer: shared rules with linear consequents, and random effects per task.

    Args:
        rules: The number of rules, from 1 to 512. By default, cross-validation selects it.
        linear: Whether each consequent is a linear function. If False, it is a constant.
        offsets: Whether each task has random effects. If False, units differ at most in scale.

    Raises:
        MtlError: If a setting has the wrong type or is out of range.

    Example:
        >>> import mtl
        >>> mtl.Auto(rules=8, linear=False)
        Auto(rules=8, linear=False, offsets=True)
    """

    trainer, has_fleet = "auto", True

    rules: int | None = None
    _: KW_ONLY
    linear: bool = True
    offsets: bool = True
    hyperparameters: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    """Overrides of the trainer's constants, for ablations. A model file does not store them."""

    def __post_init__(self) -> None:
        if self.rules is not None:
            self._set_fields(rules=check_integer("rules", self.rules, 1, _MAX_RULES))
        self._check_booleans("linear", "offsets")


@dataclass(frozen=True)
class Descent(TrainerConfig):
    """The MTPM-JGDA trainer: gradient descent with surgery, on rules with constant consequents.

    Args:
        specific_rules: The number of task-specific rules: one count for all units, a mapping from
            unit label to count, or a sequence in the order of `Model.units`.
        shared_rules: The number of rules that all tasks share.
        surgery: The method that combines the gradients of the shared rules; see `mtl.surgery`.
        epochs: The number of passes over the largest task (the paper's iterations).
        batch_size: The number of rows per task and step.
        learning_rate: The initial value of every learning rate.
        adaptive: Whether the global and per-task learning rates adapt after each epoch.
        grey: Whether tasks are weighted by grey relational analysis.
        penalty: The L2 penalty on the consequents of the shared rules.
        least_width: The minimum width of a rule, as a fraction of an input's range.
        rate_change: The fraction by which a task's learning rate changes after an epoch.
        rate_smoothing: The decay per epoch of the moving average of the gradient norms.
        rate_bounds: The minimum and maximum learning rate of a task, as multiples of
            `learning_rate`.

    Raises:
        MtlError: If a setting has the wrong type or is out of range.

    Example:
        >>> import mtl
        >>> mtl.Descent(specific_rules={"A": 3, "B": 5}, surgery="pcgrad").title
        'Descent with pcgrad'
    """

    trainer, has_fleet = "descent", False

    specific_rules: int | Mapping[str, int] | Sequence[int] = 7
    shared_rules: int = 2
    surgery: str = "jgda"
    epochs: int = 100
    _: KW_ONLY
    batch_size: int = 8
    learning_rate: float = 0.2
    adaptive: bool = True
    grey: bool = True
    penalty: float = 1e-3
    least_width: float = 0.05
    rate_change: float = 0.1
    rate_smoothing: float = 0.5
    rate_bounds: tuple[float, float] = (0.1, 1.0)

    def __post_init__(self) -> None:
        if self.surgery not in (surgery_names := _native.list_surgery_methods()):
            raise MtlError(
                f"unknown surgery {self.surgery!r}, expected one of {', '.join(surgery_names)}"
            )
        if not isinstance(self.rate_bounds, list | tuple) or len(self.rate_bounds) != 2:
            raise MtlError(f"rate_bounds must be a pair (low, high), got {self.rate_bounds!r}")
        shared_rule_count = check_integer("shared_rules", self.shared_rules, 0, _MAX_RULES)

        def check_specific_count(count: object) -> int:
            minimum, maximum = int(shared_rule_count == 0), _MAX_RULES - shared_rule_count
            return check_integer("specific_rules", count, minimum, maximum)

        self._set_fields(
            specific_rules=_map_rule_counts(self.specific_rules, check_specific_count),
            shared_rules=shared_rule_count,
            epochs=check_integer("epochs", self.epochs, 1, 1_000_000),
            batch_size=check_integer("batch_size", self.batch_size, 1, 1_000_000),
            learning_rate=check_number("learning_rate", self.learning_rate, 1e-12, 1000),
            penalty=check_number("penalty", self.penalty, 0, 1000),
            least_width=check_number("least_width", self.least_width, 0.001, 1),
            rate_change=check_number("rate_change", self.rate_change, 0, 0.99),
            rate_smoothing=check_number("rate_smoothing", self.rate_smoothing, 0, 0.9999),
            rate_bounds=(
                check_number("rate_bounds[0]", self.rate_bounds[0], 1e-6, 1),
                check_number("rate_bounds[1]", self.rate_bounds[1], 1, 1000),
            ),
        )
        self._check_booleans("adaptive", "grey")

    @property
    def title(self) -> str:
        return f"Descent with {self.surgery}"

    def check_units(self, units: Sequence[str]) -> None:
        self.get_specific_rule_counts(units)

    def get_specific_rule_counts(self, units: Sequence[str]) -> list[int]:
        """Return the number of task-specific rules for each of `units`."""
        counts = self.specific_rules
        if isinstance(counts, int):
            return [counts] * len(units)
        if isinstance(counts, Mapping):
            if missing_units := [unit for unit in units if unit not in counts]:
                raise MtlError(
                    f'specific_rules has no count for unit "{missing_units[0]}", expected one for '
                    "each unit"
                )
            return [counts[unit] for unit in units]
        if len(counts) != len(units):
            raise MtlError(
                f"specific_rules has {len(counts)} counts, expected {len(units)}, one for each unit"
            )
        return list(counts)


def _map_rule_counts(
    counts: Any, transform: Callable[[Any], int]
) -> int | dict[str, int] | tuple[int, ...]:
    """Apply `transform` to each count of a `Descent.specific_rules` value."""
    if isinstance(counts, Mapping):
        return {format_label(unit): transform(count) for unit, count in counts.items()}
    return tuple(map(transform, counts)) if isinstance(counts, list | tuple) else transform(counts)


TRAINERS = {config_class.trainer: config_class for config_class in (Auto, Descent)}

# Each method's learning rate minimizes its validation error; see benches/descent_tuning.py.
_BASELINE_SETTINGS = {"adaptive": False, "grey": False, "learning_rate": 0.141}
_DESCENT_SETTINGS: dict[str, dict[str, Any]] = {
    "jgda": {},
    "jgda-fixed": {**_BASELINE_SETTINGS, "grey": True},
    "single": {"surgery": "sum", **_BASELINE_SETTINGS, "learning_rate": 0.283},
    "pcgrad": {"surgery": "pcgrad", **_BASELINE_SETTINGS},
    "gradvac": {"surgery": "gradvac", **_BASELINE_SETTINGS},
    "gradnorm": {"surgery": "gradnorm", **_BASELINE_SETTINGS},
}
METHODS = ("auto", *_DESCENT_SETTINGS)
"""The default trainer, and the methods of the paper's experiments."""

_DESCENT_SETTINGS |= {
    name: {"surgery": name, **_BASELINE_SETTINGS}
    for name in _native.list_surgery_methods()
    if name not in METHODS
}
ALL_METHODS = ("auto", *_DESCENT_SETTINGS)
"""`METHODS`, and every other surgery method with the settings of the paper's baselines."""


def resolve_method(method: str | TrainerConfig, **overrides: Any) -> TrainerConfig:
    """Return the configuration for `method`. `overrides` apply only to a named `Descent`."""
    if isinstance(method, TrainerConfig):
        return method
    if not isinstance(method, str) or method not in ALL_METHODS:
        raise MtlError(
            f"unknown method {method!r}, expected one of {', '.join(ALL_METHODS)}, or an instance "
            "of mtl.Auto or mtl.Descent"
        )
    if method == "auto":
        return Auto()
    if unknown_names := overrides.keys() - (field_names := Descent.__dataclass_fields__):
        raise MtlError(
            f"Descent has no setting {min(unknown_names)!r}, expected one of "
            f"{', '.join(field_names)}"
        )
    config = Descent(**_DESCENT_SETTINGS[method] | overrides)
    if method != "single":
        return config
    # The single-task baseline has the same number of rules per task, but shares none.
    counts = _map_rule_counts(config.specific_rules, lambda count: count + config.shared_rules)
    return replace(config, specific_rules=counts, shared_rules=0)
