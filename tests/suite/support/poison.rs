//! Filling the old bodies of moved functions with `int3`.
//!
//! The original stays runnable, so an output whose new code never ran would still give the right
//! answers. A poisoned one gives them only if control really stays in the new code.

use std::ops::Range;

use object::{Object, ObjectSegment};

use super::Function;

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const JMP_REL32: u8 = 0xe9;
const JMP_REL8: u8 = 0xeb;
const INT3: u8 = 0xcc;

/// Poisons each of the input's `moved` functions that `wanted` accepts and whose entry was patched.
/// Returns the new file, and how many were poisoned.
pub fn poison(
    input: &[u8],
    output: &[u8],
    moved: &[&Function],
    wanted: impl Fn(&Function) -> bool,
) -> (Vec<u8>, usize) {
    let file = object::File::parse(output).unwrap();
    let old_file = object::File::parse(input).unwrap();
    let ends = old_file.segments().map(|it| it.address() + it.size());
    let new_code = ends.max().unwrap();

    let mut poisoned = output.to_vec();
    let mut count = 0;
    let mut kept = Vec::new();
    for function in moved {
        let Some(patch) = entry_patch(&file, output, function.address, new_code) else {
            continue;
        };
        kept.extend(patch);
        if wanted(function) {
            count += 1;
            for part in &function.parts {
                let start = file_offset(&file, part.address);
                poisoned[start..start + part.size as usize].fill(INT3);
            }
        }
    }
    // A hop may lie in padding inside another function, so patches are restored last.
    for range in kept {
        poisoned[range.clone()].copy_from_slice(&output[range]);
    }
    (poisoned, count)
}

/// The file ranges of a patch that leads from `entry` to the new code, if there is one.
fn entry_patch(
    file: &object::File,
    bytes: &[u8],
    entry: u64,
    new_code: u64,
) -> Option<[Range<usize>; 2]> {
    let start = file_offset(file, entry);
    let first = start
        + if bytes[start..].starts_with(&ENDBR64) {
            4
        } else {
            0
        };
    let (first_end, far) = match bytes[first] {
        JMP_REL8 => (
            first + 2,
            (first + 2).wrapping_add_signed((bytes[first + 1] as i8).into()),
        ),
        _ => (first, first),
    };
    let [JMP_REL32, displacement @ ..] = *bytes[far..].first_chunk::<5>()? else {
        return None;
    };
    let distance = (far + 5) as i64 - start as i64 + i64::from(i32::from_le_bytes(displacement));
    (entry as i64 + distance >= new_code as i64).then_some([start..first_end, far..far + 5])
}

fn file_offset(file: &object::File, address: u64) -> usize {
    let offset = file.segments().find_map(|segment| {
        let (offset, size) = segment.file_range();
        let inside = address.checked_sub(segment.address())?;
        (inside < size).then_some(offset + inside)
    });
    offset.expect("the address is in the file") as usize
}
