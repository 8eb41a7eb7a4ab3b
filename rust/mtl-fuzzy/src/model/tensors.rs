//! Serialisation of a model as named arrays, which are the content of a model file.

use std::collections::BTreeMap;

use ndarray::{Array, Array1, Array2, ArrayD, Dimension};

use super::fitted_model::Model;
use super::imputer::Imputer;
use super::intervals::ConformalIntervals;
use super::network::FuzzyNetwork;
use super::outliers::{NOISE_BIN_COUNT, NoiseProfile, Objective, OutlierBounds, OutlierFilter};
use super::residuals::{
    CorrectedIntervals, ForecastModel, NeighbourModel, ResidualModel, TaskBaseline, TimeGrid,
};
use super::rule_statistics::RuleStatistics;
use super::scale::TargetScale;
use super::validation::check_shape;
use super::variance_components::{NoiseEstimate, VarianceComponents};
use crate::data::{Encoder, FeatureEncoder, FeatureKind};
use crate::error::{Error, Result};

/// One array of a model file.
#[derive(Clone, Debug, PartialEq)]
pub enum Tensor {
    /// An array of parameters in the precision of the kernels.
    F32(ArrayD<f32>),
    /// An array of counts, or of values in the original units of the data.
    F64(ArrayD<f64>),
}

impl Tensor {
    /// Returns the NumPy name of the element type.
    fn dtype(&self) -> &'static str {
        match self {
            Self::F32(_) => "float32",
            Self::F64(_) => "float64",
        }
    }
}

/// The arrays of a model, keyed by name.
pub type Tensors = BTreeMap<String, Tensor>;

impl Model {
    /// Returns the arrays of the model, keyed by their names in a model file.
    pub fn to_tensors(&self) -> Tensors {
        let mut tensors = Tensors::new();
        self.write_tensors("", &mut tensors);
        tensors
    }

    /// Returns the model that the untrusted `tensors` represent.
    ///
    /// # Errors
    ///
    /// Returns an error if an array is missing or unexpected, or has an invalid element type, shape
    /// or value.
    pub fn from_tensors(mut tensors: Tensors) -> Result<Self> {
        let model = Self::take_tensors("", &mut tensors)?;
        if let Some(name) = tensors.keys().next() {
            return Err(Error::Invalid(format!(
                "array {name:?} is not part of a model, expected no array with that name"
            )));
        }
        model.validate()?;
        Ok(model)
    }
}

/// A component of a model, stored either as the array `name` or as arrays with the prefix `name`.
trait TensorCodec: Sized {
    /// Inserts the arrays of the component into `tensors`.
    fn write_tensors(&self, name: &str, tensors: &mut Tensors);

    /// Removes the arrays of the component from `tensors`, and returns the decoded component.
    fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self>;
}

/// Implements [`TensorCodec`] for a struct, given the array name or prefix of each field.
macro_rules! impl_struct_codec {
    ($component:ident { $($field:ident: $name:literal),* $(,)? }) => {
        impl TensorCodec for $component {
            fn write_tensors(&self, prefix: &str, tensors: &mut Tensors) {
                $(self.$field.write_tensors(&[prefix, $name].concat(), tensors);)*
            }

            fn take_tensors(prefix: &str, tensors: &mut Tensors) -> Result<Self> {
                Ok(Self {
                    $($field: TensorCodec::take_tensors(&[prefix, $name].concat(), tensors)?),*
                })
            }
        }
    };
}

// These names are part of the file format, which `docs/reference/model-file.md` specifies.
impl_struct_codec! { Model {
    encoder: "encoder.",
    network: "network.",
    scales: "network.scales",
    rule_statistics: "summaries.",
    imputer: "fills.",
    intervals: "intervals.",
    variance_components: "penalties.",
    outlier_filter: "outliers.",
    residual_model: "residuals.",
}}
impl_struct_codec! { Encoder {
    features: "features",
    sentinels: "null_values",
    typical_ranges: "usual",
    target_encodings: "effects",
}}
impl_struct_codec! { FuzzyNetwork {
    centres: "centres",
    widths: "widths",
    consequents: "consequents",
    offsets: "offsets",
    rule_starts: "starts",
    log_weights: "log_weights",
}}
impl_struct_codec! { RuleStatistics {
    coverage: "coverage",
    means: "means",
    std_devs: "spreads",
    input_quantiles: "quantiles",
}}
impl_struct_codec! { Imputer {
    input_means: "centres",
    slopes: "slopes",
    rule_residual_means: "means",
    residual_std_devs: "doubts",
    input_ranges: "ranges",
}}
impl_struct_codec! { ConformalIntervals {
    tail_coefficients: "sides",
    log_width_ranges: "extents",
    noise_factors: "factors",
    absolute_scores: "scores",
    score_counts: "rows",
    signed_scores: "signed",
    target_limits: "limits",
    input_ranges: "edges",
    extrapolation_slopes: "slopes",
}}
impl_struct_codec! { VarianceComponents {
    offset_variances: "variances",
    noise: "noise",
}}
impl_struct_codec! { OutlierFilter {
    objective: "objective",
    noise_profiles: "noise",
    bounds: "guards",
}}
impl_struct_codec! { ResidualModel {
    time_grid: "clock",
    typical_half_widths: "typical",
    task_baselines: "frames",
    neighbours: "peers.",
    forecast: "trends.",
}}
impl_struct_codec! { NeighbourModel {
    unit_indices: "units",
    second_moments: "moments",
    observation_counts: "weights",
    intervals: "",
}}
impl_struct_codec! { ForecastModel {
    last_timestamps: "last",
    ewma_states: "means",
    cross_products: "sums",
    intervals: "",
}}
impl_struct_codec! { CorrectedIntervals {
    noise_factors: "factors",
    signed_scores: "scores",
    score_counts: "rows",
}}

/// Implements [`TensorCodec`] for a vector of structs, stored with one column per listed field.
macro_rules! impl_record_codec {
    ($record:ident, [$($field:ident),+]) => {
        impl TensorCodec for Vec<$record> {
            fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
                let rows: Vec<_> = self.iter().map(|record| [$(record.$field),+]).collect();
                rows.write_tensors(name, tensors);
            }

            fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
                let rows = Vec::<[_; _]>::take_tensors(name, tensors)?;
                Ok(rows.into_iter().map(|[$($field),+]| $record { $($field),+ }).collect())
            }
        }
    };
}
impl_record_codec! { TargetScale, [centre, std_dev, lower, upper] }
impl_record_codec! { OutlierBounds, [lower, upper, downtime_threshold] }
impl_record_codec! { NoiseEstimate, [variance, rows_per_observation] }
impl_record_codec! { TaskBaseline, [noise_factor, prediction_mean, prediction_std_dev] }

/// Implements [`TensorCodec`] for the arrays and the vectors of one float type.
macro_rules! impl_float_codecs {
    ($element:ty, $variant:ident, $dtype:literal) => {
        impl<D: Dimension> TensorCodec for Array<$element, D> {
            fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
                tensors.insert(name.to_owned(), Tensor::$variant(self.clone().into_dyn()));
            }

            fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
                let array = match tensors.remove(name) {
                    Some(Tensor::$variant(array)) => array,
                    tensor => return Err(build_dtype_error(name, tensor, $dtype)),
                };
                if let Some(value) = array.iter().find(|value| !value.is_finite()) {
                    return Err(Error::Invalid(format!(
                        "array {name} is not finite: it has the value {value}, \
                         expected only finite values"
                    )));
                }
                convert_dimensionality(name, array)
            }
        }

        impl TensorCodec for Vec<$element> {
            fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
                Array1::from(self.clone()).write_tensors(name, tensors);
            }

            fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
                Ok(Array1::<$element>::take_tensors(name, tensors)?.to_vec())
            }
        }
    };
}
impl_float_codecs!(f32, F32, "float32");
impl_float_codecs!(f64, F64, "float64");

/// Returns the error for a `tensor` that is missing or does not have `expected_dtype`.
fn build_dtype_error(name: &str, tensor: Option<Tensor>, expected_dtype: &str) -> Error {
    Error::Invalid(match tensor {
        Some(tensor) => format!(
            "array {name} has dtype {}, expected {expected_dtype}",
            tensor.dtype()
        ),
        None => format!("array {name} is missing, expected an array of {expected_dtype}"),
    })
}

/// Returns `array` with the static dimensionality `D`, or an error if its dimension count differs.
fn convert_dimensionality<T, D: Dimension>(name: &str, array: ArrayD<T>) -> Result<Array<T, D>> {
    let shape = array.raw_dim();
    array.into_dimensionality().map_err(|_| {
        Error::Invalid(format!(
            "array {name} has shape {:?}, expected a {}-dimensional array",
            shape.slice(),
            D::NDIM.unwrap_or_default(),
        ))
    })
}

/// Rows of a fixed length are stored as a matrix, which has that many columns even if it is empty.
impl<T: Copy, const COLUMN_COUNT: usize> TensorCodec for Vec<[T; COLUMN_COUNT]>
where
    Array2<T>: TensorCodec,
{
    fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
        Array2::from(self.clone()).write_tensors(name, tensors);
    }

    fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
        let array = Array2::<T>::take_tensors(name, tensors)?;
        check_shape(name, array.shape(), &[array.nrows(), COLUMN_COUNT])?;
        Ok(array
            .outer_iter()
            .map(|row| std::array::from_fn(|column_index| row[column_index]))
            .collect())
    }
}

impl TensorCodec for Vec<usize> {
    fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
        let values: Vec<_> = self.iter().map(|&value| value as f64).collect();
        values.write_tensors(name, tensors);
    }

    fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
        let values = Vec::<f64>::take_tensors(name, tensors)?;
        Ok(values.into_iter().map(|value| value as usize).collect())
    }
}

/// An optional component is present if the name of any array starts with its prefix.
impl<T: TensorCodec> TensorCodec for Option<T> {
    fn write_tensors(&self, prefix: &str, tensors: &mut Tensors) {
        if let Some(component) = self {
            component.write_tensors(prefix, tensors);
        }
    }

    fn take_tensors(prefix: &str, tensors: &mut Tensors) -> Result<Self> {
        let is_present = tensors.keys().any(|name| name.starts_with(prefix));
        is_present
            .then(|| T::take_tensors(prefix, tensors))
            .transpose()
    }
}

/// Removes the one-dimensional array `name` from `tensors`, and returns its `LEN` values.
fn take_fixed_array<const LEN: usize>(name: &str, tensors: &mut Tensors) -> Result<[f64; LEN]> {
    let array = Array1::<f64>::take_tensors(name, tensors)?;
    check_shape(name, array.shape(), &[LEN])?;
    Ok(std::array::from_fn(|index| array[index]))
}

impl TensorCodec for TimeGrid {
    fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
        let values = vec![
            self.sampling_interval,
            self.day_length,
            self.daily_slot_count,
            self.weekly_slot_count,
        ];
        values.write_tensors(name, tensors);
    }

    fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
        let [
            sampling_interval,
            day_length,
            daily_slot_count,
            weekly_slot_count,
        ] = take_fixed_array(name, tensors)?;
        Ok(Self {
            sampling_interval,
            day_length,
            daily_slot_count,
            weekly_slot_count,
        })
    }
}

impl TensorCodec for Objective {
    fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
        vec![f64::from(*self as u8)].write_tensors(name, tensors);
    }

    fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
        match take_fixed_array(name, tensors)? {
            [0.0] => Ok(Self::Mean),
            [1.0] => Ok(Self::Normal),
            [value] => Err(Error::Invalid(format!(
                "array {name} has the value {value:?}, expected 0 (mean) or 1 (normal)"
            ))),
        }
    }
}

/// The stored form of a [`NoiseProfile`]:
/// `[min, max, median_abs_residual, kurtosis, bin_medians.., bin_variances..]`.
type NoiseProfileRow = [f32; 4 + 2 * NOISE_BIN_COUNT];

impl TensorCodec for Vec<NoiseProfile> {
    fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
        let rows: Vec<_> = self.iter().map(encode_noise_profile).collect();
        rows.write_tensors(name, tensors);
    }

    fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
        let rows = Vec::<NoiseProfileRow>::take_tensors(name, tensors)?;
        Ok(rows.into_iter().map(decode_noise_profile).collect())
    }
}

fn encode_noise_profile(profile: &NoiseProfile) -> NoiseProfileRow {
    let values = [
        &profile.prediction_range[..],
        &[profile.median_abs_residual, profile.kurtosis],
        &profile.bin_medians,
        &profile.bin_variances,
    ]
    .concat();
    std::array::from_fn(|index| values[index])
}

fn decode_noise_profile(row: NoiseProfileRow) -> NoiseProfile {
    let [min, max, median_abs_residual, kurtosis, bin_values @ ..] = row;
    NoiseProfile {
        prediction_range: [min, max],
        median_abs_residual,
        kurtosis,
        bin_medians: std::array::from_fn(|bin_index| bin_values[bin_index]),
        bin_variances: std::array::from_fn(|bin_index| bin_values[NOISE_BIN_COUNT + bin_index]),
    }
}

/// A [`FeatureEncoder`] as `[kind_tag, parameter, valid_min, valid_max, centre, scale_factor]`. The
/// parameter is the knee, the period or the level count, depending on the kind.
type FeatureRow = [f64; 6];

impl TensorCodec for Vec<FeatureEncoder> {
    fn write_tensors(&self, name: &str, tensors: &mut Tensors) {
        let rows: Vec<_> = self.iter().map(encode_feature).collect();
        rows.write_tensors(name, tensors);
    }

    fn take_tensors(name: &str, tensors: &mut Tensors) -> Result<Self> {
        let rows = Vec::<FeatureRow>::take_tensors(name, tensors)?;
        rows.into_iter()
            .map(|row| decode_feature(name, row))
            .collect()
    }
}

fn encode_feature(feature: &FeatureEncoder) -> FeatureRow {
    let (kind_tag, parameter) = match feature.kind {
        FeatureKind::Numeric => (0.0, 0.0),
        FeatureKind::Logarithmic(knee) => (0.0, knee),
        FeatureKind::Circular(period) => (1.0, period),
        FeatureKind::Categorical(level_count) => (2.0, level_count as f64),
        FeatureKind::TargetEncoded {
            level_count,
            input_count,
        } => (2.0 + input_count as f64, level_count as f64),
    };
    [
        kind_tag,
        parameter,
        feature.valid_min,
        feature.valid_max,
        feature.centre,
        feature.scale_factor,
    ]
}

fn decode_feature(array_name: &str, row: FeatureRow) -> Result<FeatureEncoder> {
    let [
        kind_tag,
        parameter,
        valid_min,
        valid_max,
        centre,
        scale_factor,
    ] = row;
    let kind = match kind_tag {
        0.0 if parameter == 0.0 => FeatureKind::Numeric,
        0.0 => FeatureKind::Logarithmic(parameter),
        1.0 => FeatureKind::Circular(parameter),
        2.0 => FeatureKind::Categorical(parameter as usize),
        3.0.. => FeatureKind::TargetEncoded {
            level_count: parameter as usize,
            input_count: kind_tag as usize - 2,
        },
        _ => {
            return Err(Error::Invalid(format!(
                "array {array_name} has the feature kind {kind_tag:?}, expected 0, 1, 2 or at \
                 least 3"
            )));
        }
    };
    Ok(FeatureEncoder {
        kind,
        valid_min,
        valid_max,
        centre,
        scale_factor,
    })
}

#[cfg(test)]
mod tests {
    use ndarray::{ArrayD, IxDyn};

    use super::{TaskBaseline, Tensor, TensorCodec, Tensors};

    #[test]
    fn empty_record_array_must_have_one_column_per_field() {
        let decode_baselines = |column_count: usize| {
            let array = Tensor::F64(ArrayD::zeros(IxDyn(&[0, column_count])));
            let mut tensors = Tensors::from([("residuals.frames".to_owned(), array)]);
            Vec::<TaskBaseline>::take_tensors("residuals.frames", &mut tensors)
        };
        assert_eq!(decode_baselines(3), Ok(Vec::new()));
        assert_eq!(
            decode_baselines(2).unwrap_err().to_string(),
            "array residuals.frames has shape [0, 2], expected [0, 3]",
        );
    }
}
