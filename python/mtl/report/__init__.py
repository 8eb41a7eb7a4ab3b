"""The HTML report, and the plots of comparisons and backtests.

The submodules are imported on first use, because Matplotlib is slow to import.
"""

from typing import TYPE_CHECKING

from mtl.lazy_exports import build_lazy_getattr

if TYPE_CHECKING:
    from mtl.report.page import html as html
    from mtl.report.page import write as write

__all__ = ["html", "write"]
__getattr__ = build_lazy_getattr(__name__, {"mtl.report.page": __all__})
