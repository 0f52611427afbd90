//! Results as GitHub-flavoured Markdown, for a job's summary or a pull request.
//!
//! Whatever comes from a file or a user goes in a code span or block, where it can neither format,
//! link nor mention anyone.

use std::ops::Range;

use super::names::one_line;

pub(crate) trait Markdown {
    /// Paragraphs, lists and tables, each ending in a newline. Empty ones are left out.
    fn markdown(&self) -> Vec<String>;
}

/// `failure` is why a check failed, if one did.
pub(crate) fn document(mut blocks: Vec<String>, failure: Option<&str>) -> String {
    blocks.extend(failure.map(|why| format!("**Failed:**\n\n{}", verbatim(why))));
    blocks.retain(|block| !block.is_empty());
    // A blank line at the end keeps apart the results that a job appends to one file.
    blocks.join("\n") + "\n"
}

pub(super) fn heading(command: &str, [a, b]: [&String; 2]) -> String {
    format!(
        "### restitch {command}: {} (A) and {} (B)\n",
        code(a),
        code(b)
    )
}

/// More backticks than `text` has in a row.
fn fence(text: &str, least: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max();
    "`".repeat(least.max(longest.unwrap_or(0) + 1))
}

fn code(text: &str) -> String {
    let (text, fence) = (one_line(text), fence(text, 1));
    let gap = if fence.len() > 1 || text.is_empty() {
        " "
    } else {
        ""
    };
    format!("{fence}{gap}{text}{gap}{fence}")
}

/// A bar ends a table's cell even inside a code span, and parsers differ on one behind a backslash.
pub(super) fn cell(text: &str) -> String {
    code(&text.replace("\\|", "\\u{5c}|")).replace('|', "\\|")
}

pub(super) fn verbatim(text: &str) -> String {
    let fence = fence(text, 3);
    format!("{fence}text\n{}\n{fence}\n", text.trim_end())
}

pub(super) struct Table {
    head: String,
    rows: String,
}

impl Table {
    /// The columns of `numbers` are aligned to the right.
    pub(super) fn new<'a>(
        titles: impl IntoIterator<Item = &'a str>,
        numbers: Range<usize>,
    ) -> Self {
        let titles = Vec::from_iter(titles);
        let rule = |at| {
            if numbers.contains(&at) {
                "--:|"
            } else {
                "---|"
            }
        };
        let rules: String = (0..titles.len()).map(rule).collect();
        Self {
            head: format!("| {} |\n|{rules}\n", titles.join(" | ")),
            rows: String::new(),
        }
    }

    pub(super) fn add(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows += &format!("| {} |\n", Vec::from_iter(cells).join(" | "));
    }

    /// Empty if it has no rows.
    pub(super) fn finish(self) -> String {
        match self.rows.is_empty() {
            true => self.rows,
            false => self.head + &self.rows,
        }
    }
}
