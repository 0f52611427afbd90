//! Which function each of a profile's entries is for.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::guids::Locals;
use super::warnings::{Warning, Warnings};
use crate::base::error::{Error, Result};
use crate::format::profile::{FunctionProfile, Profile};
use crate::recover::{FunctionIndex, Program};

/// Pairs entries with functions, in the profile's order. An entry appears once for each function
/// that it applies to, or once with `None` if it names none.
pub(crate) fn match_functions<'profile>(
    program: &Program<'_>,
    profile: &'profile Profile,
    warnings: &mut Warnings,
) -> Result<Vec<(&'profile FunctionProfile, Option<FunctionIndex>)>> {
    let wants_units = profile
        .functions
        .iter()
        .any(|entry| entry.unit.is_some() || entry.guid.is_some());
    let units = if wants_units {
        program.unit_names()?
    } else {
        Vec::new()
    };
    let locals = Locals::for_profile(program, profile);
    let build_id = program.image.file.build_id_text();
    if let (Some(measured), Some(own)) = (&profile.build_id, &build_id)
        && measured != own
    {
        warnings.add(Warning::OtherBuild, || {
            format!("its build id is {measured}, not {own}")
        });
    }

    // For each function, the entry that has it so far, and whether by an alias.
    let mut holders: FxHashMap<FunctionIndex, (usize, bool)> = FxHashMap::default();
    let mut named = Vec::new();
    let look_up = |entry: &FunctionProfile| -> Vec<_> {
        entry.names.iter().map(|name| program.named(name)).collect()
    };
    let bearers: Vec<_> = profile.functions.par_iter().map(look_up).collect();
    for (number, (entry, bearers)) in profile.functions.iter().zip(bearers).enumerate() {
        let mut functions = Vec::new();
        let mut lacks_unit = false;
        for (position, bearers) in bearers.into_iter().enumerate() {
            for function in bearers {
                if entry.unit.is_some() && units[function].as_deref() != entry.unit.as_deref() {
                    lacks_unit |= units[function].is_none();
                    continue;
                }
                let symbol = (program.functions[function].entry, &*entry.names[position]);
                let unit = units.get(function.index()).and_then(Option::as_deref);
                if !locals.admit(entry, symbol, unit) {
                    continue;
                }
                functions.push(function);
                let claim = (number, position > 0);
                let holder = holders.entry(function).or_insert(claim);
                let earlier = &profile.functions[holder.0];
                if holder.0 != number && earlier.names[0] == entry.names[0] {
                    return Err(Error::Mismatch(format!(
                        "lines {} and {} of the profile both start an entry for {}; remove one, \
                         or tell static functions apart with `m` lines",
                        earlier.line, entry.line, entry.names[0]
                    )));
                }
                // As in LLVM, an entry that has the name as an alias wins.
                if claim.1 && !holder.1 {
                    *holder = claim;
                }
            }
        }
        functions.sort_unstable();
        functions.dedup();
        if functions.is_empty() {
            warnings.add(
                if lacks_unit {
                    Warning::NoUnits
                } else {
                    Warning::Unmatched
                },
                || describe(entry),
            );
        }
        named.push(functions);
    }
    if holders.is_empty() {
        let causes: String = warnings
            .messages()
            .map(|message| format!("\n  {message}"))
            .collect();
        return Err(Error::Mismatch(match profile.functions.is_empty() {
            true => "the profile names no function".into(),
            false => format!(
                "the profile matches nothing in the binary; is it another program's, or was the binary stripped?{causes}"
            ),
        }));
    }

    let mut matches = Vec::new();
    for (number, (entry, functions)) in profile.functions.iter().zip(named).enumerate() {
        if functions.is_empty() {
            matches.push((entry, None));
        }
        for function in functions {
            match holders[&function].0 == number {
                true => matches.push((entry, Some(function))),
                false => warnings.add(Warning::Superseded, || describe(entry)),
            }
        }
    }
    Ok(matches)
}

fn describe(entry: &FunctionProfile) -> String {
    let unit = entry
        .unit
        .as_ref()
        .map(|unit| format!(" in {unit}"))
        .unwrap_or_default();
    format!("{}{unit} (line {})", entry.names[0], entry.line)
}
