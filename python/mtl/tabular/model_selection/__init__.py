"""Out-of-sample evaluation: hold-out assessment, comparison of methods, and backtests."""

from mtl.tabular.model_selection.assessment import Assessment, assess, assess_split
from mtl.tabular.model_selection.backtesting import backtest, run_backtest
from mtl.tabular.model_selection.comparison import BASELINE_METHOD, METRICS, Comparison
from mtl.tabular.model_selection.feature_suggestions import suggest_time_features
from mtl.tabular.model_selection.splits import Split, split_by_time, split_from_tables
from mtl.tabular.model_selection.trials import compare, compare_split, resolve_methods
