//! Compares the adaptive learning rates with values calculated by hand.

use mtl_surgery::{AdaptiveRates, AdaptiveRatesState, Error, GramMatrix, RateSettings};
use ndarray::array;

const SETTINGS: RateSettings = RateSettings {
    change: 0.1,
    smoothing: 0.75,
    bounds: (0.5, 2.0),
};

#[test]
fn two_epochs_match_manual_calculation() {
    let mut rates = AdaptiveRates::new(2, 0.2, SETTINGS).unwrap();
    let first_gram = GramMatrix::new(array![[3.0, 0.0], [0.0, 4.0]].view());
    rates.record_step(&first_gram).unwrap();
    assert_eq!(rates.shared_rate(), 0.2);
    rates.update_rates(&[1.0, 1.0]).unwrap();
    assert!((rates.shared_rate() - 0.2 * 0.5 / (3.0 + 4.0 + 1.0)).abs() < 1e-15);

    // The cosine is −0.6, and G becomes ¾ · 9 + ¼ · 1 = 7 and ¾ · 16 + ¼ · 100 = 37.
    let second_gram = GramMatrix::new(array![[1.0, 0.0], [-6.0, 8.0]].view());
    rates.record_step(&second_gram).unwrap();
    rates.update_rates(&[0.5, 1.5]).unwrap();
    assert_eq!(rates.task_rates(), [0.2 * 1.1, 0.2 * 0.9]);
    let expected = 0.2 * 0.2 / (7_f64.sqrt() + 37_f64.sqrt() + 1.0);
    assert!((rates.shared_rate() - expected).abs() < 1e-15);
}

#[test]
fn rates_stay_within_bounds_and_ignore_nan_errors() {
    let mut rates = AdaptiveRates::new(3, 1.0, SETTINGS).unwrap();
    for epoch in (0..50).map(f64::from) {
        rates.update_rates(&[-epoch, epoch, f64::NAN]).unwrap();
    }
    assert_eq!(rates.task_rates(), [2.0, 0.5, 1.0]);
}

#[test]
fn non_finite_gradient_is_rejected_without_changing_state() {
    let mut rates = AdaptiveRates::new(1, 1.0, SETTINGS).unwrap();
    let result = rates.record_step(&GramMatrix::new(array![[f64::INFINITY]].view()));
    assert_eq!(result, Err(Error::NonFiniteGradient { task_index: 0 }));
    rates
        .record_step(&GramMatrix::new(array![[3.0]].view()))
        .unwrap();
    rates.update_rates(&[1.0]).unwrap();
    assert_eq!(rates.shared_rate(), 0.25);
}

#[test]
fn invalid_saved_state_is_rejected() {
    let mut rates = AdaptiveRates::new(2, 1.0, SETTINGS).unwrap();
    let three_task_state = AdaptiveRates::new(3, 1.0, SETTINGS)
        .unwrap()
        .state()
        .clone();
    let expected_error = Error::RateStateLengthMismatch {
        actual: 3,
        expected: 2,
    };
    assert_eq!(rates.load_state(three_task_state), Err(expected_error));

    let negative_rate_state = AdaptiveRatesState {
        shared_rate: -1.0,
        ..rates.state().clone()
    };
    let result = rates.load_state(negative_rate_state);
    assert_eq!(result, Err(Error::InvalidRateState(-1.0)));
    assert_eq!(rates.shared_rate(), 1.0);
}
