//! Names functions so that each entry of a profile matches exactly one.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::error::Result;
use crate::format::elf::symbols::name_by_address;
use crate::recover::{FunctionIndex, Program};

pub(super) struct Namer<'a> {
    program: &'a Program<'a>,
    may_have_namesakes: Vec<bool>,
    /// For the names of those functions, how many functions have each.
    bearers: FxHashMap<&'a str, usize>,
    /// The same within each unit.
    bearers_in_unit: FxHashMap<(&'a str, Arc<str>), usize>,
    /// Empty if none of the functions shares a name, since reading DWARF takes time.
    units: Vec<Option<Arc<str>>>,
}

impl<'a> Namer<'a> {
    pub(super) fn new(program: &'a Program<'a>, functions: &[FunctionIndex]) -> Result<Self> {
        let may_have_namesakes = program.may_have_namesakes();
        let names = |function: FunctionIndex| {
            let own = program.names(function).iter();
            let own = own.take(if may_have_namesakes[function] {
                usize::MAX
            } else {
                0
            });
            own.map(move |name| (&**name, function))
        };
        let (mut bearers, mut bearers_in_unit) = (FxHashMap::default(), FxHashMap::default());
        for (name, _) in program.function_indices().flat_map(names) {
            *bearers.entry(name).or_default() += 1;
        }
        let mut wanted = functions.iter().copied().flat_map(names);
        let units = match wanted.any(|(name, _)| bearers[name] > 1) {
            true => program.unit_names()?,
            false => Vec::new(),
        };
        for (name, function) in program.function_indices().flat_map(names) {
            if let Some(Some(unit)) = units.get(function.index()) {
                *bearers_in_unit.entry((name, unit.clone())).or_default() += 1;
            }
        }
        Ok(Self {
            program,
            may_have_namesakes,
            bearers,
            bearers_in_unit,
            units,
        })
    }

    /// Whether another function has this one of a function's names.
    fn is_shared(&self, function: FunctionIndex, name: &str) -> bool {
        self.may_have_namesakes[function] && self.bearers[name] > 1
    }

    /// The fields of the `f` line, and of the `m` line if one is needed. A function that neither a
    /// name nor a unit singles out goes by its address.
    pub(super) fn names_and_unit(&self, function: FunctionIndex) -> (Vec<String>, Option<String>) {
        let unit = self.units.get(function.index()).and_then(Option::as_ref);
        let unit = unit.filter(|unit| is_one_field(unit));
        let (mut names, mut needs_unit) = (Vec::new(), false);
        for name in self
            .program
            .names(function)
            .iter()
            .filter(|name| is_one_field(name))
        {
            let is_shared = self.is_shared(function, name);
            let is_alone_in = |unit: &Arc<str>| self.bearers_in_unit[&(&**name, unit.clone())] == 1;
            if !is_shared || unit.is_some_and(is_alone_in) {
                needs_unit |= is_shared;
                names.push(name.to_string());
            }
        }
        if names.is_empty() {
            names.push(self.by_address(function));
        }
        (names, unit.filter(|_| needs_unit).map(|it| it.to_string()))
    }

    /// A name that needs no unit.
    pub(super) fn unique_name(&self, function: FunctionIndex) -> String {
        let mut names = self.program.names(function).iter();
        names
            .find(|name| is_one_field(name) && !self.is_shared(function, name))
            .map_or_else(|| self.by_address(function), |name| name.to_string())
    }

    fn by_address(&self, function: FunctionIndex) -> String {
        name_by_address(self.program.functions[function].entry)
    }
}

fn is_one_field(text: &str) -> bool {
    // Names are long and nearly always ASCII, which is checked many bytes at a time.
    let is_plain = (text.bytes()).fold(true, |all, byte| all & byte.is_ascii_graphic());
    !text.is_empty()
        && !text.starts_with('#')
        && (is_plain || !text.contains(|c: char| c.is_whitespace() || c.is_control()))
}
