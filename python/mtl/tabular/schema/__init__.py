"""The schema, trainer configuration and metadata of a model, and the adapter to the Rust core."""

from mtl.tabular.schema.arrays import as_matrix, build_array_batch, mask_sentinels
from mtl.tabular.schema.column_roles import (
    DEFAULT_UNIT,
    UNBOUNDED,
    WEIGHT_COLUMN,
    Bounds,
    ColumnRoles,
    Objective,
)
from mtl.tabular.schema.fitted_model import FittedModel
from mtl.tabular.schema.model_schema import Feature, Schema, build_unknown_label_error
from mtl.tabular.schema.native_adapter import (
    NativeAdapter,
    get_level_inputs,
    index_label_variants,
    mask_out_of_range,
)
from mtl.tabular.schema.native_types import (
    BoolArray,
    Diagnostics,
    Encoding,
    EpochRecord,
    EwmaResult,
    ExclusionCounts,
    FitResult,
    Float32Array,
    Float64Array,
    FloatMatrix,
    IndexArray,
    IsolatedValue,
    ModelSelection,
    NetworkParameters,
    PartialStatistics,
    PredictionMode,
    PredictionResult,
    RuleExplanation,
)
from mtl.tabular.schema.parse_options import ParseOptions
from mtl.tabular.schema.time_config import DAY_MICROSECONDS, Clock, TimeFeatureConfig, TimeState
from mtl.tabular.schema.trainer_config import (
    ALL_METHODS,
    METHODS,
    TRAINERS,
    Auto,
    Descent,
    TrainerConfig,
    resolve_method,
)
from mtl.tabular.schema.training_metadata import (
    ExcludedRows,
    TrainingMetadata,
    format_exclusions,
    merge_exclusions,
)
