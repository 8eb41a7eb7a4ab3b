"""Model inspection: exact parameters, explanations of predictions, and the surrogate summary.

The exports are imported on first use, so that `mtl explain` does not import the surrogate.
"""

from typing import TYPE_CHECKING

from mtl.lazy_exports import build_lazy_getattr

if TYPE_CHECKING:
    from mtl.tabular.inspection.display import describe_model, format_model_html, format_model_text
    from mtl.tabular.inspection.explanation import build_explanation_query
    from mtl.tabular.inspection.rounding import format_number
    from mtl.tabular.inspection.rule_base import RuleBase
    from mtl.tabular.inspection.rule_table import build_rule_table
    from mtl.tabular.inspection.surrogate import Summary, summarise_model
else:
    __getattr__ = build_lazy_getattr(
        __name__,
        {
            f"{__name__}.display": ("describe_model", "format_model_html", "format_model_text"),
            f"{__name__}.explanation": ("build_explanation_query",),
            f"{__name__}.rounding": ("format_number",),
            f"{__name__}.rule_base": ("RuleBase",),
            f"{__name__}.rule_table": ("build_rule_table",),
            f"{__name__}.surrogate": ("Summary", "summarise_model"),
        },
    )
