//! Direct multi-step forecasting of residuals: for each horizon, a ridge regression on the EWMAs
//! of the most recent residuals.

use faer::{Mat, MatRef};
use ndarray::{ArrayView2, Axis, aview2, s};
use rayon::prelude::*;

use super::correction::ResidualCorrection;
use super::panel::{Observation, ResidualPanel};
use super::smoothing::{Regressors, SeasonalSmoother};
use crate::data::spread_indices;
use crate::model::{FORECAST_HORIZONS, REGRESSOR_COUNT, ResidualModel};
use crate::optim::Cholesky;

/// The share of the means' variance that is taken for noise.
const RIDGE: f64 = 0.02;
/// The precision of each slope's prior, whose deviation is then 0.15.
const SLOPE_PRECISION: f64 = 45.0;
/// A horizon counts once it has this many observations.
const LEAST_WEIGHT: f64 = 20.0;
/// The hindcasts at each horizon in one call, and the fewest origins of those.
const HINDCASTS: usize = 4000;
const LEAST_ORIGINS: usize = 24;
/// The steps after which a hindcast counts half.
const HALF_LIFE: f64 = 4000.0;

/// In a horizon's sums, the regressors are followed by the later residual and the weight.
const RESIDUAL: usize = REGRESSOR_COUNT;
const WEIGHT: usize = REGRESSOR_COUNT + 1;

/// The regressors of a forecast of `observation`, as they were at an earlier origin.
pub(super) struct Hindcast<'a> {
    pub observation: &'a Observation,
    /// The index into [`FORECAST_HORIZONS`].
    pub horizon_index: usize,
    pub regressors: Regressors,
    weight: f32,
}

/// A timestamp from which hindcasts are made, with the fleet's smoother at that timestamp.
struct ForecastOrigin {
    time: f64,
    fleet: SeasonalSmoother,
    weight: f32,
}

/// One horizon's slopes, and the unexplained fraction of the residual's standard deviation.
#[derive(Clone, Copy)]
struct HorizonRegression {
    slopes: Regressors,
    ratio: f32,
}

impl HorizonRegression {
    const NOTHING_KNOWN: Self = Self {
        slopes: [0.0; REGRESSOR_COUNT],
        ratio: 1.0,
    };

    fn new(sums: ArrayView2<f64>) -> Self {
        let (squares, weight) = (sums[[RESIDUAL, RESIDUAL]], sums[[WEIGHT, WEIGHT]]);
        if weight < LEAST_WEIGHT || squares <= 0.0 {
            return Self::NOTHING_KNOWN;
        }
        let gram = Mat::from_fn(REGRESSOR_COUNT, REGRESSOR_COUNT, |a, b| sums[[a, b]]);
        let right = Mat::from_fn(REGRESSOR_COUNT, 1, |at, _| sums[[RESIDUAL, at]]);
        let trace = gram.diagonal().column_vector().sum();
        let ridge = RIDGE * trace / REGRESSOR_COUNT as f64 + SLOPE_PRECISION * squares / weight;
        let ridged = &gram + Mat::<f64>::identity(REGRESSOR_COUNT, REGRESSOR_COUNT) * ridge;
        let slopes = Cholesky::new(ridged.as_ref()).solve(right.as_ref());
        let dot = |other: MatRef<f64>| (slopes.transpose() * other)[(0, 0)];
        let explained = 2.0 * dot(right.as_ref()) - dot((gram * &slopes).as_ref());
        Self {
            slopes: std::array::from_fn(|at| slopes[(at, 0)] as f32),
            ratio: (1.0 - explained / squares).clamp(1e-4, 1.0).sqrt() as f32,
        }
    }
}

/// One target's regressions, one for each of the [`FORECAST_HORIZONS`].
pub(super) struct DirectForecaster(Vec<HorizonRegression>);

impl DirectForecaster {
    pub fn new(residuals: &ResidualModel, target: usize) -> Self {
        let sums = residuals
            .forecast
            .cross_products
            .index_axis(Axis(0), target);
        let mut each: Vec<_> = sums.outer_iter().map(HorizonRegression::new).collect();
        // What is further ahead is never known better.
        for at in 1..each.len() {
            each[at].ratio = each[at].ratio.max(each[at - 1].ratio);
        }
        Self(each)
    }

    /// Returns the forecast at `horizon_index`, which is no correction past the last horizon.
    pub fn predict_horizon(
        &self,
        horizon_index: usize,
        regressors: &Regressors,
    ) -> ResidualCorrection {
        let HorizonRegression { slopes, ratio } = self
            .0
            .get(horizon_index)
            .unwrap_or(&HorizonRegression::NOTHING_KNOWN);
        ResidualCorrection {
            shift: slopes.iter().zip(regressors).map(|(a, x)| a * x).sum(),
            std_dev_ratio: *ratio,
        }
    }

    /// Between the fitted horizons by the logarithm. Past twice the last, nothing is known.
    fn ahead(&self, steps: f64, regressors: &Regressors) -> ResidualCorrection {
        let at = FORECAST_HORIZONS
            .partition_point(|&own| own <= steps)
            .max(1)
            - 1;
        let near = FORECAST_HORIZONS[at];
        let far = FORECAST_HORIZONS.get(at + 1).copied().unwrap_or(2.0 * near);
        let share = (steps / near).log(far / near).clamp(0.0, 1.0) as f32;
        let (near, far) = (
            self.predict_horizon(at, regressors),
            self.predict_horizon(at + 1, regressors),
        );
        ResidualCorrection {
            shift: near.shift + share * (far.shift - near.shift),
            std_dev_ratio: near.std_dev_ratio + share * (far.std_dev_ratio - near.std_dev_ratio),
        }
    }
}

impl ResidualModel {
    /// Returns the forecast residual of each observation that follows its unit's last residual.
    pub(super) fn compute_forecasts(
        &self,
        panel: &ResidualPanel,
    ) -> Vec<Vec<Option<ResidualCorrection>>> {
        let regressions = DirectForecaster::new(self, panel.target_index);
        let (fleet, step) = (
            SeasonalSmoother::for_fleet(self, panel),
            self.sampling_interval(),
        );
        let each = panel.series.par_iter().enumerate().map(|(unit, points)| {
            let own = SeasonalSmoother::for_unit(self, panel, unit);
            let each = points.iter().map(|point| {
                (own.last_timestamp > f64::MIN && point.timestamp > own.last_timestamp).then(|| {
                    let regressors = own.compute_regressors(&fleet, point.local_time);
                    regressions.ahead((point.timestamp - own.last_timestamp) / step, &regressors)
                })
            });
            each.collect()
        });
        each.collect()
    }

    /// Returns hindcasts of `panel` from origins that are evenly spaced over its timestamps.
    pub(super) fn generate_hindcasts<'a>(&self, panel: &'a ResidualPanel) -> Vec<Hindcast<'a>> {
        let (origins, step) = (self.origins(panel), self.sampling_interval());
        let each = (0..panel.series.len())
            .into_par_iter()
            .flat_map_iter(|unit| {
                let points: Vec<_> = panel.iter_usable(unit).collect();
                let mut own = SeasonalSmoother::for_unit(self, panel, unit);
                let (mut later, mut hindcasts) = (&points[..], Vec::new());
                for origin in &origins {
                    while let Some(point) =
                        later.first().filter(|point| point.timestamp < origin.time)
                    {
                        own.add_observation(point);
                        later = &later[1..];
                    }
                    for (horizon, &steps) in FORECAST_HORIZONS.iter().enumerate() {
                        let point = point_ahead(later, steps, |point| {
                            (point.timestamp - own.last_timestamp) / step
                        });
                        hindcasts.extend(point.map(|point| Hindcast {
                            observation: point,
                            horizon_index: horizon,
                            regressors: own.compute_regressors(&origin.fleet, point.local_time),
                            weight: origin.weight,
                        }));
                    }
                }
                hindcasts
            });
        each.collect()
    }

    fn origins(&self, panel: &ResidualPanel) -> Vec<ForecastOrigin> {
        let (times, step) = (panel.collect_cross_sections(), self.sampling_interval());
        let (Some(first), Some(last)) = (times.first(), times.last()) else {
            return Vec::new();
        };
        let (first, end) = (first.timestamp, last.timestamp);
        let steps = ((end - first) / step + 1.0).min(times.len() as f64);
        let count = (HINDCASTS / panel.series.len()).max(LEAST_ORIGINS);
        let count = count.min((steps / 6.0).ceil() as usize);
        // Origins that lie close together repeat each other.
        let weight = (steps / count as f64 / f64::from(panel.rows_per_observation)).min(1.0);
        let (mut fleet, mut done) = (SeasonalSmoother::for_fleet(self, panel), 0);
        let origins = spread_indices(count, times.len()).map(|next| {
            fleet.add_cross_sections(&times[std::mem::replace(&mut done, next)..next]);
            let (time, age) = (times[next].timestamp, (end - times[next].timestamp) / step);
            ForecastOrigin {
                time,
                fleet: fleet.clone(),
                weight: (weight * (-age / HALF_LIFE).exp2().max(0.1)) as f32,
            }
        });
        origins.collect()
    }

    /// Adds `hindcasts` to the cross-products of the panel's target.
    ///
    /// The earlier cross-products of a horizon decay only if that horizon has new hindcasts.
    pub(super) fn accumulate_hindcasts(&mut self, panel: &ResidualPanel, hindcasts: &[Hindcast]) {
        let each = (0..FORECAST_HORIZONS.len()).into_par_iter().map(|horizon| {
            let (mut products, mut total) = ([[0.0; RESIDUAL + 1]; RESIDUAL + 1], 0.0);
            for made in hindcasts
                .iter()
                .filter(|made| made.horizon_index == horizon)
            {
                let x: [f64; RESIDUAL + 1] = std::array::from_fn(|at| match at {
                    RESIDUAL => made.observation.clipped_residual().into(),
                    _ => made.regressors[at].into(),
                });
                let weight = f64::from(made.weight * made.observation.regression_weight());
                for (sums, value) in products.iter_mut().zip(x) {
                    for (sum, other) in sums.iter_mut().zip(x) {
                        *sum += weight * value * other;
                    }
                }
                total += weight;
            }
            (products, total)
        });
        let steps = panel.series.iter().map(Vec::len).max().unwrap_or(0) as f64;
        let mut horizons = self
            .forecast
            .cross_products
            .index_axis_mut(Axis(0), panel.target_index);
        for (mut sums, (products, total)) in horizons.outer_iter_mut().zip(each.collect::<Vec<_>>())
        {
            if total > 0.0 {
                sums *= (-steps / HALF_LIFE).exp2();
            }
            (sums.slice_mut(s![..=RESIDUAL, ..=RESIDUAL])).scaled_add(1.0, &aview2(&products));
            sums[[WEIGHT, WEIGHT]] += total;
        }
    }
}

/// The one of the `later` points that lies about so many `steps` ahead, if there is one.
fn point_ahead<'a>(
    later: &[&'a Observation],
    steps: f64,
    ahead: impl Fn(&Observation) -> f64,
) -> Option<&'a Observation> {
    // Where rows come evenly, the one that is wanted is just so many on.
    if let Some(point) = later.get(steps as usize - 1)
        && ahead(point) == steps
    {
        return Some(point);
    }
    let point = later.get(later.partition_point(|point| ahead(point) < 0.99 * steps))?;
    (ahead(point) < 1.25 * steps).then_some(point)
}
