"""Fitting (in memory, or from a sample and streamed statistics), adaptation and updates."""

from mtl.tabular.training.adaptation import adapt_model
from mtl.tabular.training.fitting import train_model
from mtl.tabular.training.memory_limits import check_available_memory
from mtl.tabular.training.sampling import (
    Strata,
    compute_stratum_quota,
    draw_sample,
    get_max_sample_rows,
)
from mtl.tabular.training.target_filtering import mask_target_sentinels
from mtl.tabular.training.updating import UpdateLog, apply_updates, update_model
