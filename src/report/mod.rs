//! Results as values, which serialise to JSON and display as text.

pub(crate) mod diff;
pub(crate) mod dump;
mod instrument_summary;
mod layout_summary;
mod optimize_summary;
mod staleness;
mod summary;

pub use instrument_summary::{InstrumentSummary, Uncounted};
pub use layout_summary::LayoutSummary;
pub(crate) use optimize_summary::OptimizeSummary;
pub use staleness::Staleness;
pub use summary::{Skipped, Summary};

/// A symbol's name as its language writes it, or `None` if it is not mangled.
pub(crate) fn demangle(name: &str) -> Option<String> {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return Some(format!("{rust:#}"));
    }
    let symbol = cpp_demangle::Symbol::new(name)
        .ok()
        .filter(|_| name.starts_with("_Z"))?;
    symbol.demangle().ok()
}

/// Whether a user who typed `wanted` means this symbol: its name, or its demangled name with or
/// without the parameters.
pub(crate) fn is_meant(name: &str, wanted: &str) -> bool {
    let fits = |demangled: String| {
        demangled
            .strip_prefix(wanted)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
    };
    name == wanted || demangle(name).is_some_and(fits)
}
