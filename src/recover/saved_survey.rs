//! What a survey showed that graphs depend on, as bytes for a counts file to carry.
//!
//! Decoding all of a program takes longer than recovering the functions that ran. A saved survey is four
//! things in ULEB128: a hash of the ranges that were surveyed; the functions of several ranges; the
//! dead ends; and the starts of data. A list has its length in front, and addresses ascend by steps.

use gimli::Reader as _;
use smallvec::SmallVec;

use super::fragments::Group;
use super::{CodeRange, Program, RangeIndex};
use crate::base::ids::Addr;
use crate::format::elf::{Reader, reader, write_uleb};
use crate::x86::digest::mix;

pub(super) struct SavedSurvey {
    /// Each range is in one.
    pub(super) groups: Vec<Group>,
    pub(super) dead_ends: Vec<Addr>,
    pub(super) data_starts: Vec<Addr>,
}

pub(super) fn write(program: &Program<'_>) -> Vec<u8> {
    let mut out = Vec::new();
    write_uleb(&mut out, hash(&program.ranges));
    let split = (program.functions.iter()).filter(|function| function.ranges.len() > 1);
    write_uleb(&mut out, split.clone().count() as u64);
    for function in split {
        write_uleb(&mut out, function.ranges.len() as u64);
        for range in &function.ranges {
            write_uleb(&mut out, range.index() as u64);
        }
    }
    let mut dead_ends = Vec::from_iter(program.dead_ends.iter().copied());
    dead_ends.sort_unstable();
    for addresses in [&dead_ends, &program.survey.data_starts] {
        write_uleb(&mut out, addresses.len() as u64);
        let mut previous = Addr(0);
        for &address in addresses {
            write_uleb(
                &mut out,
                address - std::mem::replace(&mut previous, address),
            );
        }
    }
    out
}

pub(super) fn is_of(bytes: &[u8], ranges: &[CodeRange<'_>]) -> bool {
    reader(bytes).read_uleb128() == Ok(hash(ranges))
}

/// `None` unless the bytes are a whole saved survey. If it is of other ranges, as when the file was stripped
/// or more functions are found now, its addresses still give each function the graph that it had.
pub(super) fn read(
    bytes: &[u8],
    ranges: &[CodeRange<'_>],
    regroup: impl FnOnce() -> Vec<Group>,
) -> Option<SavedSurvey> {
    let input = &mut reader(bytes);
    let is_of_these = input.read_uleb128().ok()? == hash(ranges);
    let split = read_list(input, |input| read_list(input, |it| it.read_uleb128().ok()))?;
    Some(SavedSurvey {
        dead_ends: read_addresses(input)?,
        data_starts: read_addresses(input)?,
        groups: match is_of_these {
            true => groups(&split, ranges.len())?,
            false => regroup(),
        },
    })
}

/// `split` lists the ranges of the functions that have several.
fn groups(split: &[Vec<u64>], ranges: usize) -> Option<Vec<Group>> {
    let mut is_taken = vec![false; ranges];
    let mut take = |&index: &u64| {
        let index = index as usize;
        (!std::mem::replace(is_taken.get_mut(index)?, true)).then(|| RangeIndex::new(index))
    };
    let members = |indices: &Vec<u64>| {
        let members: SmallVec<_> = indices.iter().map(&mut take).collect::<Option<_>>()?;
        (!members.is_empty()).then_some(members)
    };
    let split: Vec<_> = split.iter().map(members).collect::<Option<_>>()?;
    let whole = (0..ranges).filter(|&index| !is_taken[index]);
    let whole = whole.map(|index| smallvec::smallvec![RangeIndex::new(index)]);
    let group = |ranges| Group {
        ranges,
        has_several_entries: false,
    };
    Some(whole.chain(split).map(group).collect())
}

fn read_addresses(input: &mut Reader<'_>) -> Option<Vec<Addr>> {
    let mut address = 0u64;
    read_list(input, |input| {
        address = address.checked_add(input.read_uleb128().ok()?)?;
        Some(Addr(address))
    })
}

fn read_list<T>(
    input: &mut Reader<'_>,
    mut item: impl FnMut(&mut Reader<'_>) -> Option<T>,
) -> Option<Vec<T>> {
    let length = input.read_uleb128().ok()?;
    (0..length).map(|_| item(input)).collect()
}

fn hash(ranges: &[CodeRange<'_>]) -> u64 {
    let fields = |it: &CodeRange<'_>| [it.span.start.0, it.span.end.0, it.names.len() as u64];
    ranges.iter().flat_map(fields).fold(0, mix)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::elf::Elf;

    #[test]
    fn a_whole_saved_survey_stands_in_for_the_survey_and_any_less_is_set_aside() {
        let file = Elf::parse(include_bytes!("../../testdata/sample/sample")).unwrap();
        let saved_survey = Program::load(&file).unwrap().saved_survey();
        for length in 0..=saved_survey.len() {
            let program = Program::recall(&file, Some(&saved_survey[..length])).unwrap();
            let was_surveyed = (program.survey.ranges.iter()).any(|scan| scan.last.is_some());
            assert_eq!(was_surveyed, length < saved_survey.len(), "{length} bytes");
            assert_eq!(program.saved_survey(), saved_survey, "{length} bytes");
        }
    }
}
