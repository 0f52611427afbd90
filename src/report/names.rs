//! Symbols as people read and type them.

/// A symbol's name as its language writes it, or `None` if it is not mangled.
pub(super) fn demangle(name: &str) -> Option<String> {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return Some(format!("{rust:#}"));
    }
    let symbol = cpp_demangle::Symbol::new(name)
        .ok()
        .filter(|_| name.starts_with("_Z"))?;
    symbol.demangle().ok()
}

/// Whether `is_wanted` accepts a way to type this symbol: as it is, or demangled with or without
/// the parameters.
pub(crate) fn any_spelling(name: &str, is_wanted: impl Fn(&str) -> bool) -> bool {
    is_wanted(name)
        || demangle(name).is_some_and(|text| {
            let ends = text.match_indices('(').map(|(at, _)| at);
            ends.filter(|&end| end > 0)
                .chain([text.len()])
                .any(|end| is_wanted(&text[..end]))
        })
}
