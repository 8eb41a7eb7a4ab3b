"""The metadata that a model stores about its fit. The dataclass fields are header keys."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from mtl.formatting import format_count
from mtl.tabular.schema.column_roles import Objective
from mtl.tabular.schema.native_types import EpochRecord, ModelSelection
from mtl.tabular.schema.trainer_config import TrainerConfig

# The keys are stored in model files and printed in JSON output.
_CAUSE_DESCRIPTIONS = {
    "missing": "is missing",
    "absurd": "is out of range",
    "far": "is far outside its training range",
    "inferred": "was imputed",
    "weightless": "is 0",
    "unknown": "has an unknown label",
    "untrained": "names a unit that has no training rows for some target",
}


@dataclass(frozen=True)
class ExcludedRows:
    """The number of `rows` that one `cause` affects in one `column`.

    A row may count under several causes and columns.
    """

    column: str
    cause: str
    rows: int


@dataclass(frozen=True)
class TrainingMetadata:
    """The settings and row counts of a fit, available as `Model.training`."""

    method: TrainerConfig
    seed: int
    rows: tuple[int, ...] = field(repr=False)
    """The row count of each task, ordered by unit and then by target."""
    dropped: tuple[ExcludedRows, ...] = ()
    choice: ModelSelection | None = None
    history: tuple[EpochRecord, ...] = field(default=(), repr=False)
    objective: Objective = "mean"
    weight: str | None = None
    """The name of the column of row weights."""
    incomplete: tuple[ExcludedRows, ...] = ()
    """The missing feature values of rows that were still used for training."""


def format_exclusions(exclusions: Iterable[ExcludedRows]) -> str:
    """Return one indented line per exclusion, each preceded by a newline."""
    return "".join(
        f'\n  "{exclusion.column}" {_CAUSE_DESCRIPTIONS[exclusion.cause]} in '
        f"{format_count(exclusion.rows, 'row')}"
        for exclusion in exclusions
    )


def merge_exclusions(exclusions: Iterable[ExcludedRows]) -> list[ExcludedRows]:
    """Sum the row counts of the `exclusions` that have the same column and cause."""
    row_counts: Counter[tuple[str, str]] = Counter()
    for exclusion in exclusions:
        row_counts[exclusion.column, exclusion.cause] += exclusion.rows
    return [ExcludedRows(column, cause, count) for (column, cause), count in row_counts.items()]
