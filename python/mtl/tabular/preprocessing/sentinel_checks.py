"""Rejection of undeclared conventional sentinels, such as -999.

Such a sentinel is a convention of the entire export, so it may also occur in columns where it is a
plausible value. The same applies to an isolated value that occurs in both a target and a feature.
Other sentinels are detected statistically, by the encoder and by `find_target_sentinels`.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from mtl import _native
from mtl.errors import MtlError
from mtl.formatting import quote_shell_argument
from mtl.tabular.frames import Table, get_float_representations, select_column
from mtl.tabular.schema import ParseOptions

_SAMPLE_ROWS = 20_000
# A value within this share of a code is near it, however narrow the column is.
_NEAR = 0.2
# With fewer distinct values, a column holds flags or settings, which may lie any distance apart.
_LEAST_DISTINCT = 8

_CODES = [sign * code for code in _native.CONVENTIONAL_SENTINELS for sign in (1, -1)]
_HELD_AS = {form: float(code) for code in _CODES for form in get_float_representations(float(code))}


def check_sentinels(
    table: Table,
    names: Sequence[str],
    parse_options: ParseOptions | None = None,
    targets: Sequence[str] = (),
) -> None:
    """Raise MtlError for a sentinel that repeats in a column and is far from its other values.

    The columns `names` are Float64, with the `null_values` already removed. The check makes one
    streaming pass, a second if a sentinel is within a column's range, and a third if it repeats.
    """

    def measure(expressions: list[pl.Expr]) -> tuple[float, ...]:
        named = [expression.alias(str(at)) for at, expression in enumerate(expressions)]
        return table.select(named).row(0) if named else ()

    names = list(dict.fromkeys(names))
    ends = measure(
        [end for name in names for end in (select_column(name).min(), select_column(name).max())]
    )
    head = table.collect(table.frame.select(map(select_column, names)).head(_SAMPLE_ROWS))
    ranges = dict(zip(names, zip(ends[::2], ends[1::2], strict=True), strict=True))
    shared = _shared_ends(ranges, targets)
    in_range = [
        (name, code)
        for name, (low, high) in ranges.items()
        for code in _without_neighbours(head[name], shared.intersection((low, high)))
        if low is not None and low <= code <= high
        if parse_options is None or code not in parse_options.get_real_values(name)
    ]
    counts = measure([(select_column(name) == code).sum() for name, code in in_range])
    present = {suspect: count for suspect, count in zip(in_range, counts, strict=True) if count}
    repeated = [suspect for suspect, count in present.items() if count > 1]
    verdicts = measure(
        [_is_far(name, code, [c for n, c in present if n == name]) for name, code in repeated]
    )
    refused = [suspect for suspect, far in zip(repeated, verdicts, strict=True) if far]
    for code in shared:
        holders = {name for name, value in refused if value == code}
        if holders.isdisjoint(targets) or holders.issubset(targets):
            refused = [suspect for suspect in refused if suspect[1] != code]
    if refused:
        spelled = {code: repr(_HELD_AS.get(code, code)).removesuffix(".0") for _, code in refused}
        findings = "; ".join(
            f'column "{name}" has the value {spelled[code]} in {present[name, code]:,} rows'
            for name, code in refused
        )
        pairs = quote_shell_argument(",".join(f"{name}={spelled[code]}" for name, code in refused))
        raise MtlError(
            f"{findings}, far from all its other values. This is probably a sentinel for a missing "
            f"value: pass --null-values {pairs}, or "
            f"--null-values={','.join(dict.fromkeys(spelled.values()))} if it applies to every "
            f"column. If the values are real, pass --real-values {pairs} "
            "(null_values= and real_values= in Python)"
        )


def _shared_ends(ranges: Mapping[str, tuple[float, float]], targets: Sequence[str]) -> set[float]:
    """The values, other than 0 and the usual codes, at which both a target and a feature end."""
    own, others = (
        {end for name, ends in ranges.items() if (name in targets) is side for end in ends}
        for side in (True, False)
    )
    return {end for end in own & others if end and math.isfinite(end) and end not in _HELD_AS}


def _without_neighbours(values: pl.Series, also: set[float]) -> list[float]:
    """The codes that no other value is near. A few rows clear most codes, at almost no cost."""
    is_setting = bool(also) and values.n_unique() < _LEAST_DISTINCT
    codes = np.array([*_HELD_AS, *(() if is_setting else also)])
    others = np.setdiff1d(values.to_numpy(), codes)
    reach = _NEAR * np.abs(codes)
    alone = others.searchsorted(codes - reach) == others.searchsorted(codes + reach)
    return [float(code) for code in codes[alone]]


def _is_far(name: str, code: float, codes: list[float]) -> pl.Expr:
    values = select_column(name)
    others = pl.when(values.is_finite() & ~values.is_in(codes)).then(values)
    below = pl.when(others < code).then(others).max()
    above = pl.when(others > code).then(others).min()
    gap = pl.min_horizontal(code - below, above - code)
    nearest = pl.when(code - below == gap).then(below).otherwise(above)
    # A real extreme ends a tail, so the gap is judged against that tail's length.
    past_the_tail = (gap > 2 * (nearest - others.mean()).abs()) & (gap > _NEAR * abs(code))
    # However wide its range, a quantity that barely goes below zero does not jump to -999.
    wrong_sign = (others.min() > _NEAR * code) & (code < 0)
    return (past_the_tail | wrong_sign).fill_null(abs(code) >= 999)
