"""Detection of each unit's events: stops, anomalous intervals, persistent shifts and data gaps."""

from mtl.tabular.events.difference_in_differences import estimate_difference_in_differences
from mtl.tabular.events.event_table import aggregate_events, list_events
from mtl.tabular.events.residual_store import NOISE_INTERVAL, collect_residuals
