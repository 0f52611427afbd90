//! The error for a wrong line, shown the way a compiler would.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// How many characters of a long line are shown on each side of the fault, and of the fault.
const CONTEXT: usize = 40;

/// A line of a profile that cannot be read. `Display` shows `file:line`, the line, and what was
/// expected there.
#[derive(Clone, Debug)]
pub struct ProfileError {
    file_name: String,
    line: usize,
    excerpt: String,
    span: Range<usize>,
    message: String,
}

impl ProfileError {
    pub(crate) fn new(
        file_name: &str,
        line: usize,
        text: &str,
        span: Range<usize>,
        message: &str,
    ) -> Self {
        let mut excerpt = printable(&tail(&text[..span.start]));
        let start = excerpt.len();
        excerpt += &printable(&head(&text[span.clone()]));
        let end = excerpt.len();
        excerpt += &printable(&head(&text[span.end..]));
        Self {
            file_name: printable(file_name),
            line,
            excerpt,
            span: start..end,
            message: printable(message),
        }
    }

    /// The number of the wrong line, from 1.
    pub fn line(&self) -> usize {
        self.line
    }
}

impl fmt::Display for ProfileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = format!("{}:{}: {}", self.file_name, self.line, self.message);
        let snippet = Snippet::source(&self.excerpt)
            .line_start(self.line)
            .annotation(AnnotationKind::Primary.span(self.span.clone()));
        let report = Level::ERROR.no_name().primary_title(title).element(snippet);
        f.write_str(&Renderer::plain().render(&[report]))
    }
}

impl std::error::Error for ProfileError {}

/// The start of a text that may be as long as the file.
pub(crate) fn head(text: &str) -> String {
    match text.char_indices().nth(CONTEXT) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

fn tail(text: &str) -> String {
    match text.char_indices().nth_back(CONTEXT) {
        Some((start, _)) => format!("...{}", &text[start..]),
        None => text.to_owned(),
    }
}

/// Text from the file, with nothing left in it that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    text.replace('\t', " ")
        .replace(char::is_control, "\u{fffd}")
}
