//! The entries that make a debugger show a frame for each call that we have inlined.
//!
//! They are what a compiler would write. Behind its base types, the unit has an *origin* for each callee, by which
//! debuggers find it from a name. The scope of each call ends with an instance of that origin.

use gimli::{AttributeSpecification, DwAt, DwForm, DwTag, Encoding, Range, UnitOffset, constants};
use rustc_hash::FxHashMap;

use super::abbreviations::Abbreviations;
use super::buffer::{Buffer, Target};
use super::callees::{Callees, Names, Scope, Variable};
use super::file_table::Source;
use super::fragments::byte_at;
use super::lists::{ListName, Lists};
use super::moves::Moves;
use super::rows::OldTable;
use super::sites::Site;
use super::slots::Edit;

/// What one unit gets.
#[derive(Default)]
pub(super) struct Frames<'a> {
    /// By scope.
    calls: Vec<Call<'a>>,
    origins: Vec<&'a Names>,
    origin_numbers: FxHashMap<&'a Names, usize>,
    /// The files of the calls that the compiler had inlined in the callees.
    pub(super) sources: Vec<&'a Source>,
    /// For each of those, once the line table is written.
    pub(super) file_numbers: FxHashMap<&'a Source, u32>,
}

pub(super) struct Call<'a> {
    /// The innermost one around it.
    scope: UnitOffset,
    site: &'a Site,
    callee: &'a Scope,
    /// Its file, line and column.
    position: [u64; 3],
}

enum Value<'a> {
    Text(&'a [u8]),
    Number(u64),
    Flag,
    Address(u64),
    Own(Target),
    /// An entry of the input, in any unit.
    Old(u64),
    List(DwForm, ListName),
}

/// Where entries are added.
pub(super) struct Writer<'w, 'a> {
    pub(super) out: &'w mut Buffer,
    pub(super) abbreviations: &'w mut Abbreviations<'a>,
    pub(super) lists: &'w mut Lists<'a>,
    pub(super) encoding: Encoding,
}

impl<'a> Frames<'a> {
    /// Each of `functions` lists old ranges, each scope before those in it.
    pub(super) fn find(
        functions: &[Vec<(Range, UnitOffset)>],
        lines: &OldTable,
        moves: &'a Moves,
        callees: &'a Callees,
    ) -> Self {
        let mut frames = Self::default();
        let place = |address| moves.sites.partition_point(|it| it.call.begin < address);
        for scopes in functions.iter().filter(|_| !moves.sites.is_empty()) {
            let mut innermost = std::collections::BTreeMap::new();
            for &(range, scope) in scopes {
                innermost.extend((place(range.begin)..place(range.end)).map(|site| (site, scope)));
            }
            for (site, scope) in innermost {
                let site = &moves.sites[site];
                let (callee, row) = (
                    &callees.0[&site.callee],
                    lines.rows_over(byte_at(site.call.begin)).last(),
                );
                let position =
                    row.map_or([0; 3], |it| [it.file, it.line, it.column].map(u64::from));
                frames.note(site, callee);
                frames.calls.push(Call {
                    scope,
                    site,
                    callee,
                    position,
                });
            }
        }
        frames.calls.sort_by_key(|it| it.scope);
        frames
    }

    fn note(&mut self, site: &Site, scope: &'a Scope) {
        if site.image(&scope.ranges).is_empty() {
            return;
        }
        if let Some(names) = &scope.function {
            self.origin_numbers.entry(names).or_insert_with(|| {
                self.origins.push(names);
                self.origins.len() - 1
            });
        }
        self.sources.extend(scope.call.as_ref().map(|it| &it.0));
        scope.children.iter().for_each(|it| self.note(site, it));
    }

    pub(super) fn calls_in(&self, scope: UnitOffset) -> &[Call<'a>] {
        let rest = &self.calls[self.calls.partition_point(|it| it.scope < scope)..];
        &rest[..rest.partition_point(|it| it.scope == scope)]
    }

    /// Returns the place of each.
    pub(super) fn write_origins(&self, writer: &mut Writer<'_, '_>) -> Vec<u64> {
        self.origins.iter().map(|it| writer.origin(it)).collect()
    }

    pub(super) fn write_calls(&self, calls: &[Call<'_>], writer: &mut Writer<'_, '_>) {
        for call in calls {
            self.write_scope(call.site, call.callee, Some(call.position), writer);
        }
    }

    fn write_scope(
        &self,
        site: &Site,
        scope: &Scope,
        position: Option<[u64; 3]>,
        writer: &mut Writer<'_, '_>,
    ) {
        let ranges = site.image(&scope.ranges);
        let Some(entry) = ranges.first().map(|it| it.begin) else {
            return;
        };
        let list = writer.lists.add_ranges(&ranges);
        let mut values = vec![(
            constants::DW_AT_ranges,
            Value::List(constants::DW_FORM_rnglistx, list),
        )];
        let mut tag = constants::DW_TAG_lexical_block;
        if let Some(names) = &scope.function {
            tag = constants::DW_TAG_inlined_subroutine;
            let origin = Target::Origin(self.origin_numbers[names]);
            values.extend([
                (constants::DW_AT_abstract_origin, Value::Own(origin)),
                (constants::DW_AT_entry_pc, Value::Address(entry)),
            ]);
            let own = (scope.call.as_ref())
                .map(|(file, line, column)| [self.file_numbers[file].into(), *line, *column]);
            let names = [
                constants::DW_AT_call_file,
                constants::DW_AT_call_line,
                constants::DW_AT_call_column,
            ];
            values.extend(
                names
                    .into_iter()
                    .zip(position.or(own).into_iter().flatten().map(Value::Number)),
            );
        }
        writer.entry(tag, true, &values);
        scope
            .variables
            .iter()
            .for_each(|it| writer.variable(site, it));
        (scope.children.iter()).for_each(|it| self.write_scope(site, it, None, writer));
        writer.out.bytes.push(0);
    }
}

impl Writer<'_, '_> {
    fn origin(&mut self, names: &Names) -> u64 {
        let declaration = || (constants::DW_AT_declaration, Value::Flag);
        let inline = (
            constants::DW_AT_inline,
            Value::Number(constants::DW_INL_inlined.0.into()),
        );
        for (tag, name) in &names.parents {
            let name = (!name.is_empty()).then_some((constants::DW_AT_name, Value::Text(name)));
            let values = name
                .into_iter()
                .chain((*tag != constants::DW_TAG_namespace).then(declaration));
            self.entry(*tag, true, &Vec::from_iter(values));
        }
        let mut values = vec![(constants::DW_AT_name, Value::Text(&names.name))];
        values.extend(
            (!names.linkage.is_empty())
                .then_some((constants::DW_AT_linkage_name, Value::Text(&names.linkage))),
        );
        if !names.parents.is_empty() {
            let declared = Value::Own(Target::InBatch(self.out.len()));
            values.push(declaration());
            self.entry(constants::DW_TAG_subprogram, false, &values);
            self.out.bytes.extend(names.parents.iter().map(|_| 0));
            values = vec![(constants::DW_AT_specification, declared)];
        }
        let place = self.out.len();
        values.push(inline);
        self.entry(constants::DW_TAG_subprogram, false, &values);
        place
    }

    /// With no location where the callee's would be wrong, which debuggers show as optimised out.
    fn variable(&mut self, site: &Site, variable: &Variable) {
        let mut values = vec![(constants::DW_AT_name, Value::Text(&variable.name))];
        values.extend(
            variable
                .type_at
                .map(|it| (constants::DW_AT_type, Value::Old(it))),
        );
        let kept = (variable.locations.iter()).filter(|it| site.keeps(&it.1, self.encoding));
        let locations = kept.flat_map(|(old, expression)| {
            site.image(&[*old])
                .into_iter()
                .map(|new| (new, &expression[..]))
        });
        let locations = Vec::from_iter(locations);
        if !locations.is_empty() {
            let list = self.lists.add_plain_locations(locations);
            values.push((
                constants::DW_AT_location,
                Value::List(constants::DW_FORM_loclistx, list),
            ));
        }
        self.entry(variable.tag, false, &values);
    }

    fn entry(&mut self, tag: DwTag, has_children: bool, values: &[(DwAt, Value<'_>)]) {
        let (encoding, out) = (self.encoding, &mut *self.out);
        let shape = |&(name, ref value): &(DwAt, Value<'_>)| {
            let form = match *value {
                Value::Text(_) => constants::DW_FORM_string,
                Value::Number(_) => constants::DW_FORM_udata,
                Value::Flag => constants::DW_FORM_flag,
                Value::Address(_) => constants::DW_FORM_addr,
                Value::Own(_) => constants::DW_FORM_ref4,
                Value::Old(_) => constants::DW_FORM_ref_addr,
                Value::List(form, list) => {
                    return Edit::list(name, form, list).shape(name, encoding);
                }
            };
            Some(AttributeSpecification::new(name, form, None))
        };
        (self.abbreviations).write_code(out, tag, has_children, values.iter().filter_map(shape));
        let word = encoding.format.word_size();
        for (_, value) in values {
            match *value {
                Value::Text(text) => out.bytes.extend(text.iter().chain(&[0])),
                Value::Number(number) | Value::List(_, ListName::Index(number)) => out.uleb(number),
                Value::Flag => out.bytes.push(1),
                Value::Address(address) => out.number(address, 8),
                Value::Own(target) => out.link(target, 4),
                Value::Old(at) => out.link(
                    Target::InSection(at),
                    if encoding.version == 2 { 8 } else { word },
                ),
                Value::List(_, ListName::Offset(target)) => out.link(target, word),
            }
        }
    }
}
