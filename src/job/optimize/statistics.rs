//! From noisy ratios to one ratio with its 95% interval.

use crate::report::Ratio;

/// The 97.5th percentile of Student's t, from 1 degree of freedom up.
const T: [f64; 10] = [
    12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228,
];

/// Takes the logarithms of independent ratios. The fifth at each end is trimmed, since a busy
/// machine makes some runs far too long; the interval is Yuen's.
pub(super) fn estimate(mut logarithms: Vec<f64>) -> Ratio {
    logarithms.sort_by(f64::total_cmp);
    let cut = logarithms.len() / 5;
    let kept = &logarithms[cut..logarithms.len() - cut];
    let centre = mean(kept);
    let reach = match kept {
        [lowest, .., highest] => {
            let clamped = Vec::from_iter(logarithms.iter().map(|it| it.clamp(*lowest, *highest)));
            let middle = mean(&clamped);
            let squares: f64 = clamped.iter().map(|it| (it - middle).powi(2)).sum();
            let freedom = kept.len() - 1;
            student(freedom) * (squares / (kept.len() * freedom) as f64).sqrt()
        }
        _ => f64::INFINITY,
    };
    Ratio {
        ratio: centre.exp(),
        low: (centre - reach).exp(),
        high: (centre + reach).exp(),
    }
}

fn student(freedom: usize) -> f64 {
    // The first terms of its expansion around the normal distribution.
    let expansion = |n: f64| 1.96 + 2.373 / n + 2.823 / (n * n) + 2.556 / (n * n * n);
    (T.get(freedom - 1).copied()).unwrap_or_else(|| expansion(freedom as f64))
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// There must be a value.
pub(super) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    mean(&values[(values.len() - 1) / 2..=values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_expansion_meets_the_tables() {
        for (freedom, t) in [(11, 2.201), (20, 2.086), (60, 2.000)] {
            assert!((student(freedom) - t).abs() < 0.001, "{freedom}");
        }
    }

    #[test]
    fn few_values_give_the_plain_interval() {
        // Their standard error is 0.1 / sqrt(3).
        let Ratio { ratio, low, high } = estimate(vec![0.1, 0.3, 0.2]);
        for (found, expected) in [(ratio, 0.2), (low, -0.048_43), (high, 0.448_43)] {
            assert!((found.ln() - expected).abs() < 1e-4, "{found}");
        }
        assert_eq!(estimate(vec![0.5]).low, 0.0);
    }
}
