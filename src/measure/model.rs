/// A count as a floating-point weight. Counts are converted nowhere else.
pub(crate) fn weight(count: u64) -> f64 {
    count as f64
}

/// `count * numerator / denominator`, rounded down and saturating; 0 if the denominator is.
pub(crate) fn scale(count: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(count) * u128::from(numerator))
        .checked_div(denominator.into())
        .map_or(0, |scaled| u64::try_from(scaled).unwrap_or(u64::MAX))
}
