//! Symbols as people read and type them.

use std::fmt::{self, Write};

/// A mangled name refers back to its own parts, so a short one may stand for gigabytes.
const LONGEST_NAME: usize = 16 << 10;

/// A symbol's name as its language writes it, or `None` if it is not mangled or would be too long.
pub(super) fn demangle(name: &str) -> Option<String> {
    let mut text = Limited(String::new());
    match rustc_demangle::try_demangle(name) {
        Ok(rust) => write!(text, "{rust:#}").ok()?,
        Err(_) if !name.starts_with("_Z") => return None,
        Err(_) => {
            let symbol = cpp_demangle::Symbol::new(name).ok()?;
            (symbol.structured_demangle(&mut text, &Default::default())).ok()?;
        }
    }
    Some(text.0)
}

/// A name from a file, with escapes for whatever would break or reorder a line.
pub(crate) fn one_line(name: &str) -> String {
    let mut text = String::with_capacity(name.len());
    for c in name.chars() {
        match c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => text.extend(c.escape_default()),
            false => text.push(c),
        }
    }
    text
}

struct Limited(String);

impl Write for Limited {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        match self.0.len() + text.len() {
            ..=LONGEST_NAME => self.0.write_str(text),
            _ => Err(fmt::Error),
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_doubles_with_each_parameter_stays_mangled() {
        // Each parameter is a pair of the one before.
        let name = |depth: u8| {
            let steps = (0..depth).map(|step| {
                char::from_digit(step.into(), 36)
                    .unwrap()
                    .to_ascii_uppercase()
            });
            steps.fold("_Z1f1PIiiE".to_owned(), |name, last| {
                format!("{name}S_IS{last}_S{last}_E")
            })
        };
        assert_eq!(
            demangle(&name(1)).unwrap(),
            "f(P<int, int>, P<P<int, int>, P<int, int> >)"
        );
        assert_eq!(demangle(&name(34)), None);
    }
}
