//! Encoding of raw columns as network inputs, shared by fitting and every kind of prediction.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use ndarray::{Array2, Axis, aview1};

use super::source::{BLOCK_SIZE, ColumnBlock, ColumnSource};
use super::valid_range::is_conventional_sentinel;
use crate::error::{MAX_INPUTS, MAX_LEVELS, Result, ensure};
use crate::kernel::{RowBlock, dispatch_simd, sin_turns, symlog};

/// The maximum number of null values that a user can declare. Each has up to two entries in
/// [`Encoder::sentinels`], one for `f64` columns and one for `f32` columns.
const MAX_NULL_VALUES: usize = 128;

/// The type of a feature, which determines its encoding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeatureKind {
    /// A real number, encoded as one input.
    Numeric,
    /// A heavy-tailed real number, encoded as the one input `sign(value) · ln(1 + |value| / knee)`.
    /// The field is the knee. The default trainer may convert a numeric feature to this kind, and
    /// then chooses the knee.
    Logarithmic(f64),
    /// A periodic value, such as an angle or a time of day, encoded as its sine and cosine. The
    /// field is the period.
    Circular(f64),
    /// A one-hot encoded category, with one input per level. The field is the number of levels.
    Categorical(usize),
    /// A category with too many levels for one-hot encoding. Its inputs are the fitted random
    /// effects of the level.
    TargetEncoded {
        /// The number of levels.
        level_count: usize,
        /// The number of random effects per level, which is one per target.
        input_count: usize,
    },
}

impl FeatureKind {
    /// Returns the number of network inputs that encode the feature.
    pub fn input_count(self) -> usize {
        match self {
            Self::Numeric | Self::Logarithmic(_) => 1,
            Self::Circular(_) => 2,
            Self::Categorical(input_count) | Self::TargetEncoded { input_count, .. } => input_count,
        }
    }

    /// Returns the knee of a logarithmic feature, or `None` for any other kind.
    pub fn knee(self) -> Option<f64> {
        match self {
            Self::Logarithmic(knee) => Some(knee),
            _ => None,
        }
    }

    /// Returns the number of levels of a category, or `None` for any other kind.
    #[inline(always)]
    pub(crate) fn level_count(self) -> Option<usize> {
        match self {
            Self::Categorical(level_count) | Self::TargetEncoded { level_count, .. } => {
                Some(level_count)
            }
            _ => None,
        }
    }

    /// Returns the number of values that the feature occupies in [`Encoder::target_encodings`].
    #[inline(always)]
    pub(crate) fn encoding_len(self) -> usize {
        match self {
            Self::TargetEncoded {
                level_count,
                input_count,
            } => level_count * input_count,
            _ => 0,
        }
    }

    /// Returns whether the feature is a category and `value` is finite but not a level index.
    /// `value` can be any number, because callers may pass raw arrays.
    #[inline(always)]
    pub(crate) fn is_unknown_level(self, value: f64) -> bool {
        let clamp_to_level =
            |level_count: usize| value.floor().max(0.0).min((level_count - 1) as f64);
        self.level_count()
            .is_some_and(|level_count| value.is_finite() & (value != clamp_to_level(level_count)))
    }
}

/// The scaling of numeric inputs that a trainer requires.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum InputScaling {
    /// Inputs have a mean of 0 and a standard deviation of 1.
    Standard,
    /// Inputs range from 0 to 1.
    MinMax,
}

/// The encoding of one raw column. Each of its inputs is `(value - centre) * scale_factor`, where
/// `value` is the result of the transform that `kind` specifies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FeatureEncoder {
    /// The type of the feature.
    pub kind: FeatureKind,
    /// The minimum valid raw value. A smaller value is out of range, and is treated as missing.
    pub valid_min: f64,
    /// The maximum valid raw value. A larger value is out of range, and is treated as missing.
    pub valid_max: f64,
    /// The centre, which is subtracted in `f64` to preserve the differences of values near 1e9.
    pub centre: f64,
    /// The multiplier. It is 0 for a feature that was constant in training, which has no effect.
    pub scale_factor: f64,
}

/// The transform from raw columns to network inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoder {
    /// The encoding of each raw column, in column order.
    pub features: Vec<FeatureEncoder>,
    /// The values that denote a missing value, such as -999, in both `f64` and `f32` precision.
    pub sentinels: Vec<f64>,
    /// The `[min, max]` of each feature's typical values. A conventional sentinel outside this
    /// range is treated as missing.
    pub typical_ranges: Vec<[f64; 2]>,
    /// The random effects of the [`FeatureKind::TargetEncoded`] features, laid out as
    /// `[feature][level][input]`.
    pub target_encodings: Vec<f32>,
}

impl Encoder {
    /// Returns the number of network inputs.
    pub fn input_count(&self) -> usize {
        self.features
            .iter()
            .map(|feature| feature.kind.input_count())
            .sum()
    }

    /// Returns the encoded inputs of `source` as an (inputs × rows) array. Missing values,
    /// out-of-range values and unknown levels are encoded as NaN.
    ///
    /// # Errors
    ///
    /// Returns an error if `source` does not have one column per feature.
    pub fn encode_features(&self, source: &dyn ColumnSource) -> Result<Array2<f32>> {
        let (row_count, column_count) = source.shape();
        let feature_count = self.features.len();
        ensure!(
            column_count == feature_count,
            "features has {column_count} columns, expected {feature_count}"
        );
        let mut encoded_inputs = Array2::zeros((self.input_count(), row_count));
        let mut raw_columns = vec![[0.0; BLOCK_SIZE]; column_count];
        let mut inputs = vec![RowBlock::ZERO; self.input_count()];
        for (block_index, mut output_block) in encoded_inputs
            .axis_chunks_iter_mut(Axis(1), BLOCK_SIZE)
            .enumerate()
        {
            let block_len = output_block.ncols();
            source.read_rows(block_index * BLOCK_SIZE, block_len, &mut raw_columns);
            for (FeatureEncoder { kind, .. }, column) in self.features.iter().zip(&mut raw_columns)
            {
                *column = column.map(|value| {
                    if kind.is_unknown_level(value) {
                        f64::NAN
                    } else {
                        value
                    }
                });
            }
            dispatch_simd!(simd => self.encode_block(simd, &raw_columns, &mut inputs));
            for (mut output, input) in output_block.rows_mut().into_iter().zip(&inputs) {
                output.assign(&aview1(&input.0[..block_len]));
            }
        }
        Ok(encoded_inputs)
    }

    /// Returns whether `value` is non-finite, or is a sentinel in a feature that is not a category.
    pub(crate) fn is_missing(&self, feature_index: usize, value: f64) -> bool {
        let is_sentinel = self.features[feature_index].kind.level_count().is_none()
            && self.sentinels.contains(&value);
        is_sentinel || !value.is_finite()
    }

    /// Returns whether `value` is outside the feature's typical range and is not missing.
    pub(crate) fn is_atypical(&self, feature_index: usize, value: f64) -> bool {
        let [typical_min, typical_max] = self.typical_ranges[feature_index];
        (value < typical_min || value > typical_max) && !self.is_missing(feature_index, value)
    }

    /// Returns whether `value` is atypical, and is either outside the feature's valid range or a
    /// conventional sentinel.
    pub(crate) fn is_out_of_range(&self, feature_index: usize, value: f64) -> bool {
        let FeatureEncoder {
            valid_min,
            valid_max,
            ..
        } = self.features[feature_index];
        self.is_atypical(feature_index, value)
            && (value < valid_min || value > valid_max || is_conventional_sentinel(value))
    }

    /// Returns an error, which names the model file array, if a shape or a value is invalid.
    pub(crate) fn validate(&self) -> Result<()> {
        ensure!(
            self.sentinels.len() <= 2 * MAX_NULL_VALUES,
            "array encoder.null_values has {} entries, expected at most {}. \
             Declare at most {MAX_NULL_VALUES} null values",
            self.sentinels.len(),
            2 * MAX_NULL_VALUES,
        );
        ensure!(
            self.typical_ranges.len() == self.features.len(),
            "array encoder.usual has shape [{}, 2], expected [{}, 2]",
            self.typical_ranges.len(),
            self.features.len(),
        );
        for (feature_index, feature) in self.features.iter().enumerate() {
            feature.validate(feature_index, self.typical_ranges[feature_index])?;
        }
        let expected_len: usize = self
            .features
            .iter()
            .map(|feature| feature.kind.encoding_len())
            .sum();
        ensure!(
            self.target_encodings.len() == expected_len,
            "array encoder.effects has shape [{}], expected [{expected_len}]",
            self.target_encodings.len(),
        );
        for effect in &self.target_encodings {
            ensure!(
                effect.abs() < 1e6,
                "array encoder.effects has the value {effect:?}, expected a magnitude below 1e6",
            );
        }
        Ok(())
    }

    /// Encodes one block of `raw_columns` into `inputs`. The inputs of a missing value are NaN.
    ///
    /// Returns the null mask, which is 0 for a complete row and NaN for any other row.
    #[inline(always)]
    pub(crate) fn encode_block<S: Simd>(
        &self,
        simd: S,
        raw_columns: &[ColumnBlock],
        inputs: &mut [RowBlock],
    ) -> RowBlock {
        let mut cursor = EncodingCursor::new(inputs);
        self.encode_columns(simd, raw_columns, &mut cursor);
        cursor.null_mask
    }

    /// Encodes the next `raw_columns.len()` features of a block, and advances `cursor` past them.
    #[simd]
    pub(crate) fn encode_columns<S: Simd>(
        &self,
        simd: S,
        raw_columns: &[ColumnBlock],
        cursor: &mut EncodingCursor,
    ) {
        for column in raw_columns {
            let feature_index = cursor.feature_index;
            let feature = &self.features[feature_index];
            let inputs = cursor
                .remaining_inputs
                .split_off_mut(..feature.kind.input_count())
                .unwrap_or_default();
            let encodings =
                &self.target_encodings[cursor.encoding_offset..][..feature.kind.encoding_len()];
            cursor.feature_index = feature_index + 1;
            cursor.encoding_offset += encodings.len();
            if feature.encode_column(
                simd,
                column,
                self.typical_ranges[feature_index],
                encodings,
                inputs,
            ) {
                cursor.has_atypical_values |=
                    self.mask_invalid_values(feature_index, column, inputs);
            }
            if feature.kind.level_count().is_none() {
                // `mask_invalid_values` handles the sentinels outside the typical range.
                let [typical_min, typical_max] = self.typical_ranges[feature_index];
                for &sentinel in self
                    .sentinels
                    .iter()
                    .filter(|sentinel| (typical_min..=typical_max).contains(sentinel))
                {
                    for input in inputs.iter_mut() {
                        for (x, &value) in input.0.iter_mut().zip(column) {
                            *x = if value == sentinel { f32::NAN } else { *x };
                        }
                    }
                }
            }
            // The product `x * 0.0` is NaN if `x` is not finite, and 0 otherwise.
            for (mask_value, x) in cursor.null_mask.0.iter_mut().zip(&inputs[0].0) {
                *mask_value += x * 0.0;
            }
        }
    }

    /// Sets `inputs` to NaN for each value outside the typical range that is missing or out of
    /// range. Returns whether `column` also has a valid value outside the typical range.
    #[cold]
    fn mask_invalid_values(
        &self,
        feature_index: usize,
        column: &ColumnBlock,
        inputs: &mut [RowBlock],
    ) -> bool {
        let [typical_min, typical_max] = self.typical_ranges[feature_index];
        let mut has_atypical_values = false;
        for (row_index, &value) in column
            .iter()
            .enumerate()
            .filter(|(_, value)| **value < typical_min || **value > typical_max)
        {
            if self.is_missing(feature_index, value) || self.is_out_of_range(feature_index, value) {
                inputs
                    .iter_mut()
                    .for_each(|input| input.0[row_index] = f32::NAN);
            } else {
                has_atypical_values = true;
            }
        }
        has_atypical_values
    }
}

/// The state of a partly encoded block, which [`Encoder::encode_columns`] advances.
pub(crate) struct EncodingCursor<'a> {
    /// The index of the next feature to encode.
    feature_index: usize,
    /// The offset of that feature in [`Encoder::target_encodings`].
    encoding_offset: usize,
    /// The inputs that have not been written yet.
    remaining_inputs: &'a mut [RowBlock],
    /// NaN for each row with a missing value among the encoded features, and 0 for the others.
    pub null_mask: RowBlock,
    /// Whether an encoded feature has a valid value outside its typical range.
    pub has_atypical_values: bool,
}

impl<'a> EncodingCursor<'a> {
    /// Returns a cursor at the first feature, which writes to `inputs`.
    #[inline(always)]
    pub fn new(inputs: &'a mut [RowBlock]) -> Self {
        Self {
            feature_index: 0,
            encoding_offset: 0,
            remaining_inputs: inputs,
            null_mask: RowBlock::ZERO,
            has_atypical_values: false,
        }
    }
}

impl FeatureEncoder {
    /// Returns an error if the feature's parameters are invalid or inconsistent with its
    /// `typical_range`.
    fn validate(&self, feature_index: usize, typical_range: [f64; 2]) -> Result<()> {
        let check_positive = |name: &str, value: f64| {
            ensure!(
                value.is_normal() && value > 0.0,
                "array encoder.features has the {name} {value:?} in row {feature_index}, \
                 expected a positive finite number",
            );
            Ok(())
        };
        let check_count = |name: &str, count: usize, max_count: usize| {
            ensure!(
                (1..=max_count).contains(&count),
                "array encoder.features has {count} {name} in row {feature_index}, \
                 expected 1 to {max_count}",
            );
            Ok(())
        };
        match self.kind {
            FeatureKind::Numeric => {}
            FeatureKind::Logarithmic(knee) => check_positive("knee", knee)?,
            FeatureKind::Circular(period) => check_positive("period", period)?,
            FeatureKind::Categorical(level_count) => {
                check_count("levels", level_count, MAX_INPUTS)?
            }
            FeatureKind::TargetEncoded {
                level_count,
                input_count,
            } => {
                check_count("levels", level_count, MAX_LEVELS)?;
                check_count("inputs", input_count, MAX_INPUTS)?;
            }
        }
        let Self {
            valid_min,
            valid_max,
            scale_factor,
            ..
        } = *self;
        let [typical_min, typical_max] = typical_range;
        ensure!(
            [valid_min, typical_min, typical_max, valid_max].is_sorted(),
            "array encoder.usual has the range {typical_range:?} in row {feature_index}, expected \
             an ascending range within [{valid_min:?}, {valid_max:?}] from encoder.features",
        );
        ensure!(
            scale_factor.is_finite(),
            "array encoder.features has the scale factor {scale_factor:?} in row {feature_index}, \
             expected a finite number",
        );
        Ok(())
    }

    /// Writes the feature's `inputs` for one block of its `column`, and returns whether a value may
    /// be outside `typical_range`. `encodings` is its slice of [`Encoder::target_encodings`].
    #[inline(always)]
    fn encode_column<S: Simd>(
        &self,
        simd: S,
        column: &ColumnBlock,
        typical_range: [f64; 2],
        encodings: &[f32],
        inputs: &mut [RowBlock],
    ) -> bool {
        let (centre, scale_factor) = (self.centre, self.scale_factor);
        let scale_value = |value: f32| (value - centre as f32) * scale_factor as f32;
        match self.kind {
            FeatureKind::Numeric => {
                let [scaled_min, scaled_max] = typical_range
                    .map(|bound| ((bound - centre) * scale_factor).clamp(-1e30, 1e30) as f32);
                let lane_count = S::f32s::LEN;
                // The comparison gives a mask in which every lane is false.
                let mut atypical_mask = S::f32s::splat(simd, 0.0).simd_lt(0.0);
                for (output, values) in inputs[0]
                    .0
                    .chunks_exact_mut(lane_count)
                    .zip(column.chunks_exact(lane_count))
                {
                    let (low_half, high_half) = values.split_at(lane_count / 2);
                    let scaled_low_half =
                        (S::f64s::from_slice(simd, low_half) - centre) * scale_factor;
                    let scaled_values = scaled_low_half
                        .narrow((S::f64s::from_slice(simd, high_half) - centre) * scale_factor);
                    atypical_mask |=
                        scaled_values.simd_lt(scaled_min) | scaled_values.simd_gt(scaled_max);
                    scaled_values.store_slice(output);
                }
                return atypical_mask.any_true();
            }
            FeatureKind::Logarithmic(knee) => {
                let (inverse_knee, mut has_atypical_values) = (1.0 / knee, false);
                for (x, &value) in inputs[0].0.iter_mut().zip(column) {
                    *x = scale_value(symlog((value * inverse_knee) as f32));
                    has_atypical_values |= (value < typical_range[0]) | (value > typical_range[1]);
                }
                return has_atypical_values;
            }
            FeatureKind::Circular(period) => {
                let frequency = 1.0 / period;
                let [sines, cosines] = inputs else {
                    return false;
                };
                let mut has_atypical_values = false;
                for ((sine, cosine), &value) in sines.0.iter_mut().zip(&mut cosines.0).zip(column) {
                    let turns = value * frequency;
                    let phase = (turns - turns.round_ties_even()) as f32;
                    (*sine, *cosine) = (
                        scale_value(sin_turns(phase)),
                        scale_value(sin_turns(phase + 0.25)),
                    );
                    has_atypical_values |= (value < typical_range[0]) | (value > typical_range[1]);
                }
                return has_atypical_values;
            }
            FeatureKind::Categorical(_) => {
                for (level_index, input) in inputs.iter_mut().enumerate() {
                    for (x, &value) in input.0.iter_mut().zip(column) {
                        let indicator = f32::from(u8::from(value == level_index as f64));
                        *x = scale_value(indicator) + (value * 0.0) as f32;
                    }
                }
            }
            FeatureKind::TargetEncoded { input_count, .. } => {
                for (input_index, input) in inputs.iter_mut().enumerate() {
                    for (x, &value) in input.0.iter_mut().zip(column) {
                        // An unknown level is encoded as 0, and a non-finite value as NaN.
                        let is_known_level =
                            !self.kind.is_unknown_level(value) && value.is_finite();
                        *x = if is_known_level {
                            encodings[value as usize * input_count + input_index]
                        } else {
                            (value * 0.0) as f32
                        };
                    }
                }
            }
        }
        false
    }
}
