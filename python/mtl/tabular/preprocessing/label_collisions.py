"""Detection of distinct labels that are equal after case folding and Unicode normalization."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from mtl.errors import emit_warning
from mtl.formatting import format_list
from mtl.tabular.schema import Schema


def warn_label_collisions(schema: Schema) -> None:
    """Warn of the units and levels of `schema` that differ only in case or Unicode form."""
    levels_by_column = {feature.name: feature.levels or () for feature in schema.table_features}
    for name, labels in (levels_by_column | {schema.by or "": schema.units}).items():
        collisions = [
            " and ".join(f'"{label}"' for label in group) for group in _find_collisions(labels)
        ]
        if collisions:
            emit_warning(
                f'column "{name}" has labels that differ only in case or encoding, and they are '
                f"treated as distinct: {format_list(collisions, 3)}. If they are equivalent, use "
                "one form for all"
            )


def _find_collisions(labels: Iterable[str]) -> list[list[str]]:
    labels_by_normal_form = defaultdict(list)
    for label in labels:
        labels_by_normal_form[unicodedata.normalize("NFKC", label).casefold()].append(label)
    return [group for group in labels_by_normal_form.values() if len(group) > 1]
