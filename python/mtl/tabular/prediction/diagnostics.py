"""Accumulation of the counts of null, imputed and extrapolated rows over batches."""

import threading
from collections import Counter
from collections.abc import Mapping

from mtl.formatting import format_count
from mtl.tabular.schema import (
    DEFAULT_UNIT,
    ColumnRoles,
    Diagnostics,
    ExcludedRows,
    format_exclusions,
)

_FALLBACK_MESSAGES = {
    "short_history": "had too little history for the model's memory, and are less accurate. "
    "Include the earlier rows, or pass them to update first",
    "neighbours": "had no running neighbour at their timestamp, and have the uncorrected "
    "prediction",
    "past": "are not after the training period of their unit, or their unit has none. They have "
    "the uncorrected prediction",
}


class DiagnosticLog:
    """A thread-safe log of the number of predicted rows, and of those that need a warning."""

    def __init__(self, roles: ColumnRoles) -> None:
        self.row_count = self.null_count = self.imputed_count = 0
        self._column_names = (*roles.features, roles.by or DEFAULT_UNIT, " and ".join(roles.time))
        self._fallback_counts: Counter[str] = Counter()
        self._counts_by_column_and_cause: Counter[tuple[int, str]] = Counter()
        self._lock = threading.Lock()

    def add(
        self,
        row_count: int,
        diagnostics: Diagnostics | None,
        fallback_counts: Mapping[str, int] | None = None,
    ) -> None:
        """Record one batch.

        `fallback_counts` has the number of rows with a `"short_history"`, and under the name of
        the `PredictionMode.correction` the number of rows that it could not correct.
        """
        with self._lock:
            self.row_count += row_count
            if fallback_counts:
                self._fallback_counts.update(fallback_counts)
            if diagnostics:
                self.null_count += diagnostics.null_count
                self.imputed_count += diagnostics.imputed_count
                counts_by_cause = diagnostics.null_causes | {
                    "inferred": diagnostics.imputed_by_column,
                    "far": diagnostics.extrapolated_by_column,
                }
                for cause, counts in counts_by_cause.items():
                    self._counts_by_column_and_cause.update(
                        {(index, cause): count for index, count in enumerate(counts) if count}
                    )

    @property
    def null_causes(self) -> tuple[ExcludedRows, ...]:
        """The causes of the null predictions. A row may count under several."""
        return self._get_counts("absurd", "missing", "unknown", "untrained")

    def format_warnings(self) -> list[str]:
        """Return the warning about null predictions, if any, and the accuracy warnings."""
        if not self.null_count:
            return self.format_accuracy_warnings()
        null_warning = (
            f"predictions are null in {self._format_fraction(self.null_count)}:"
            f"{format_exclusions(self.null_causes)}"
        )
        return [null_warning, *self.format_accuracy_warnings()]

    def format_accuracy_warnings(self) -> list[str]:
        """Return the warnings about rows whose predictions are not null, but less accurate."""
        messages = [
            f"{self._format_fraction(count)} {_FALLBACK_MESSAGES[reason]}"
            for reason, count in self._fallback_counts.items()
        ]
        if self.imputed_count:
            messages.append(
                f"a feature was imputed in {self._format_fraction(self.imputed_count)}. A list in "
                "missing= (--missing) limits which features may be imputed:"
                f"{format_exclusions(self._get_counts('inferred'))}"
            )
        if extrapolated := self._get_counts("far"):
            messages.append(
                "some predictions are extrapolated. If a value is a sentinel, declare it in "
                f"null_values (--null-values):{format_exclusions(extrapolated)}"
            )
        return messages

    def _format_fraction(self, count: int) -> str:
        return f"{count:,} of {format_count(self.row_count, 'row')}"

    def _get_counts(self, *causes: str) -> tuple[ExcludedRows, ...]:
        return tuple(
            ExcludedRows(self._column_names[index], cause, count)
            for (index, cause), count in sorted(self._counts_by_column_and_cause.items())
            if cause in causes
        )
