//! How much of a file's code lies outside every function that was found.

use super::wording::percent;
use crate::format::elf::Section;
use crate::recover::Program;

/// Every file has a few bytes of start-up code that nothing describes.
const WORTH_A_LINE: f64 = 0.05;

/// Neither padding nor the linker's stubs count.
pub(crate) fn unaccounted_percent(program: &Program<'_>) -> f64 {
    let is_own = |it: &&Section<'_>| !it.name.starts_with(b".plt") && !it.is_named(".iplt");
    let sections = || program.image.code_sections.iter().copied().filter(is_own);
    let gaps = sections().flat_map(|it| it.span.select(&program.survey.gaps, |gap| gap.0.start));
    let unaccounted = gaps.map(|(span, _)| span.size()).sum();
    percent(unaccounted, sections().map(|it| it.span.size()).sum())
}

pub(super) fn describe(percent: f64) -> Option<String> {
    (percent >= WORTH_A_LINE).then(|| {
        format!(
            "{percent:.1}% of the code is in no known function, so it is neither counted nor moved"
        )
    })
}
