//! Names functions so that each entry of a profile matches exactly one.

use std::sync::Arc;

use crate::base::error::Result;
use crate::format::elf::symbols::name_by_address;
use crate::recover::{FunctionIndex, Program};

pub(super) struct Namer<'a> {
    program: &'a Program<'a>,
    may_have_namesakes: Vec<bool>,
    /// Empty if none of the functions shares a name, since reading DWARF takes time.
    units: Vec<Option<Arc<str>>>,
}

impl<'a> Namer<'a> {
    pub(super) fn new(program: &'a Program<'a>, functions: &[FunctionIndex]) -> Result<Self> {
        let may_have_namesakes = program.may_have_namesakes();
        let mut names = (functions.iter())
            .filter(|&&function| may_have_namesakes[function])
            .flat_map(|&function| program.names(function));
        let needs_units = names.any(|name| program.named(name).len() > 1);
        let units = if needs_units {
            program.unit_names()?
        } else {
            Vec::new()
        };
        Ok(Self {
            program,
            may_have_namesakes,
            units,
        })
    }

    /// The other functions that have this one of a function's names.
    fn namesakes(&self, function: FunctionIndex, name: &str) -> Vec<FunctionIndex> {
        let mut bearers = match self.may_have_namesakes[function] {
            true => self.program.named(name),
            false => Vec::new(),
        };
        bearers.retain(|&other| other != function);
        bearers
    }

    /// The fields of the `f` line, and of the `m` line if one is needed. A function that neither a
    /// name nor a unit singles out goes by its address.
    pub(super) fn names_and_unit(&self, function: FunctionIndex) -> (Vec<String>, Option<String>) {
        let unit_of = |function: FunctionIndex| self.units.get(function.index())?.as_deref();
        let unit = unit_of(function).filter(|unit| is_one_field(unit));
        let (mut names, mut needs_unit) = (Vec::new(), false);
        for name in self
            .program
            .names(function)
            .iter()
            .filter(|name| is_one_field(name))
        {
            let namesakes = self.namesakes(function, name);
            if namesakes
                .iter()
                .all(|&other| unit.is_some() && unit_of(other) != unit)
            {
                needs_unit |= !namesakes.is_empty();
                names.push(name.to_string());
            }
        }
        if names.is_empty() {
            names.push(self.by_address(function));
        }
        (names, unit.filter(|_| needs_unit).map(str::to_owned))
    }

    /// A name that needs no unit.
    pub(super) fn unique_name(&self, function: FunctionIndex) -> String {
        let mut names = self.program.names(function).iter();
        names
            .find(|name| is_one_field(name) && self.namesakes(function, name).is_empty())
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
