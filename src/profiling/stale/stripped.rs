//! A profile for the very build that was measured, after `strip` has taken its names away.

use rustc_hash::FxHashMap;

use super::{point_at, was_measured_on};
use crate::base::ids::Addr;
use crate::format::elf::symbols::name_by_address;
use crate::format::profile::{FunctionProfile, Profile};
use crate::recover::Program;

/// What stands in for a build id in a file that has none.
pub(crate) fn code_hash(program: &Program<'_>) -> Option<u64> {
    if program
        .image
        .file
        .build_id()
        .is_some_and(|id| !id.is_empty())
    {
        return None;
    }
    let (mut hasher, mut hash) = (blake3::Hasher::new(), [0; 8]);
    for section in &program.image.code_sections {
        hasher
            .update(&section.span.start.0.to_le_bytes())
            .update_rayon(section.bytes);
    }
    hasher.finalize_xof().fill(&mut hash);
    Some(u64::from_le_bytes(hash))
}

/// The profile with addresses for names, if it needs them and they still hold.
pub(super) fn by_address(program: &Program<'_>, profile: &Profile) -> Option<Profile> {
    let function = |entry: &FunctionProfile| program.function_with_entry(Addr(entry.address?));
    let has_units = program
        .image
        .file
        .debug_holder()
        .section(".debug_info")
        .is_some();
    let has_lost_name = |entry: &FunctionProfile| {
        function(entry).is_some_and(|it| {
            entry.unit.is_some() && !has_units
                || program.names(it).is_empty() && entry.names[0] != program.name(it)
        })
    };
    let is_same_build = || {
        was_measured_on(program, profile)
            || profile.code_hash.is_some() && profile.code_hash == code_hash(program)
    };
    if !profile.functions.iter().any(has_lost_name) || !is_same_build() {
        return None;
    }

    let (mut result, mut new_names) = (profile.clone(), FxHashMap::default());
    for (old, new) in profile.functions.iter().zip(&mut result.functions) {
        if let Some(function) = function(old) {
            let name = name_by_address(program.functions[function].entry);
            new_names.extend(old.names.iter().map(|it| (it, name.clone())));
            point_at(program, function, new);
        }
    }
    for calls in result.functions.iter_mut().map(|it| &mut it.inlined_calls) {
        let renamed = |(block, callee)| (block, new_names.get(&callee).cloned().unwrap_or(callee));
        *calls = std::mem::take(calls).into_iter().map(renamed).collect();
    }
    Some(result)
}
