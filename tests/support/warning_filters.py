"""Marks that ignore one `MtlWarning` message in a test to which that warning is incidental."""

import pytest

OUTLIER_PATTERN = r"the target in [\d,]+ rows?"


def ignore_warning(pattern):
    """Return a mark that ignores each `MtlWarning` whose message contains the regex `pattern`.

    `pattern` cannot contain a colon, which separates the fields of a warning filter.
    """
    return pytest.mark.filterwarnings(f"ignore:(?s).*{pattern}:mtl.MtlWarning")


# Under `objective="normal"`, the outlier filter excludes a few rows even of fault-free data.
ignore_outlier_warning = ignore_warning(OUTLIER_PATTERN)
ignore_short_history_warning = ignore_warning("rows had too little history")
ignore_no_neighbour_warning = ignore_warning("rows had no running neighbour")
