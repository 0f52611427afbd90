//! What the input says of each function that is inlined: its names, scopes and variables.
//!
//! The caller may lie in another unit, so nothing here counts from the callee's.

use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag, Range, UnitOffset, constants};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::file_table::{self, Source};
use super::fragments::Ranges;
use super::moves::Moves;
use super::scopes::Extent;
use super::{Result, Unit, in_order};
use crate::format::elf::Reader;
use crate::recover::{FunctionIndex, Program};

type Entry<'a> = DebuggingInformationEntry<Reader<'a>>;

/// Origins and declarations lead on for fewer steps than this, and scopes are not nested deeper.
const MAX_STEPS: usize = 8;
const MAX_DEPTH: usize = 64;
const EVERYWHERE: Range = Range {
    begin: 0,
    end: u64::MAX,
};

pub(super) struct Callees(pub(super) FxHashMap<FunctionIndex, Scope>);

/// A function, a call that the compiler has inlined in it, or a lexical block.
pub(super) struct Scope {
    /// `None` for a block.
    pub(super) function: Option<Names>,
    /// The file, line and column of an inlined call.
    pub(super) call: Option<(Source, u64, u64)>,
    pub(super) ranges: Ranges,
    pub(super) variables: Vec<Variable>,
    pub(super) children: Vec<Scope>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Names {
    pub(super) name: Vec<u8>,
    /// May be empty.
    pub(super) linkage: Vec<u8>,
    /// The namespaces and classes around it, the outermost first.
    pub(super) parents: Vec<(DwTag, Vec<u8>)>,
}

pub(super) struct Variable {
    pub(super) tag: DwTag,
    pub(super) name: Vec<u8>,
    /// The offset of its type in `.debug_info`.
    pub(super) type_at: Option<u64>,
    pub(super) locations: Vec<(Range, Vec<u8>)>,
}

impl Callees {
    /// One that no unit describes has its symbol's name.
    pub(super) fn read(program: &Program<'_>, units: &[Unit<'_>], moves: &Moves) -> Result<Self> {
        let functions = FxHashSet::from_iter(moves.sites.iter().map(|it| it.callee));
        let mut entries = Vec::from_iter(
            functions
                .into_iter()
                .map(|it| (program.functions[it].entry.0, it)),
        );
        entries.sort_unstable();
        let units = if entries.is_empty() { &[] } else { units };
        let found = in_order(
            units
                .par_iter()
                .map(|&unit| read_unit(units, unit, &entries)),
        )?;
        let mut scopes = FxHashMap::default();
        for (function, scope) in found.into_iter().flatten() {
            scopes.entry(function).or_insert(scope);
        }
        for (_, function) in entries {
            scopes.entry(function).or_insert_with(|| {
                let name = program.name(function).as_bytes().to_vec();
                Scope {
                    function: Some(Names {
                        linkage: name.clone(),
                        name,
                        parents: Vec::new(),
                    }),
                    call: None,
                    ranges: Ranges::from_slice(&[EVERYWHERE]),
                    variables: Vec::new(),
                    children: Vec::new(),
                }
            });
        }
        Ok(Self(scopes))
    }
}

/// `entries` are sorted.
fn read_unit<'a>(
    units: &[Unit<'a>],
    unit: Unit<'a>,
    entries: &[(u64, FunctionIndex)],
) -> Result<Vec<(FunctionIndex, Scope)>> {
    let first_in = |range: &Range| {
        let first = entries.get(entries.partition_point(|it| it.0 < range.begin));
        first
            .filter(|it| range.begin != 0 && it.0 < range.end)
            .map(|it| it.1)
    };
    let ranges = unit.unit_ranges()?.collect::<gimli::Result<Vec<_>>>()?;
    let mut found = Vec::new();
    if ranges.iter().find_map(first_in).is_none() {
        return Ok(found);
    }
    let mut reader = ScopeReader {
        units,
        unit,
        parents: FxHashMap::default(),
    };
    let (mut raw, mut attributes) = (unit.entries_raw(None)?, Vec::new());
    while !raw.is_empty() {
        let offset = raw.next_offset();
        let Some(abbreviation) = raw.read_abbreviation()? else {
            continue;
        };
        if abbreviation.tag() != constants::DW_TAG_subprogram {
            raw.skip_attributes(abbreviation.attributes())?;
            continue;
        }
        raw.read_attributes(abbreviation.attributes(), &mut attributes)?;
        let extent = Extent::read(unit, attributes.iter().copied())?;
        if let Some(function) = extent.ranges.iter().find_map(first_in) {
            let mut tree = unit.entries_tree(Some(offset))?;
            found.push((function, reader.scope(tree.root()?, 0)?));
        }
    }
    Ok(found)
}

/// For each function, namespace and class that lies in a namespace or class, that one.
type Parents = FxHashMap<UnitOffset, UnitOffset>;

struct ScopeReader<'u, 'a> {
    units: &'u [Unit<'a>],
    unit: Unit<'a>,
    /// By the offset of the unit.
    parents: FxHashMap<usize, Parents>,
}

impl<'a> ScopeReader<'_, 'a> {
    fn scope(
        &mut self,
        node: gimli::EntriesTreeNode<'_, '_, Reader<'a>>,
        depth: usize,
    ) -> Result<Scope> {
        let entry = node.entry();
        let number = |name| entry.attr(name).and_then(|it| it.udata_value());
        let file = number(constants::DW_AT_call_file).map(|it| file_table::source(self.unit, it));
        let [line, column] = [constants::DW_AT_call_line, constants::DW_AT_call_column]
            .map(|it| number(it).unwrap_or(0));
        let is_block = entry.tag() == constants::DW_TAG_lexical_block;
        let mut scope = Scope {
            function: (!is_block).then(|| self.names(entry)).transpose()?,
            call: file.transpose()?.map(|file| (file, line, column)),
            ranges: Extent::read(self.unit, entry.attrs().iter().copied())?.ranges,
            variables: Vec::new(),
            children: Vec::new(),
        };
        let mut children = node.children();
        while let Some(child) = children.next()? {
            match child.entry().tag() {
                constants::DW_TAG_variable | constants::DW_TAG_formal_parameter => {
                    scope.variables.extend(self.variable(child.entry())?);
                }
                constants::DW_TAG_lexical_block | constants::DW_TAG_inlined_subroutine
                    if depth < MAX_DEPTH =>
                {
                    scope.children.push(self.scope(child, depth + 1)?);
                }
                _ => {}
            }
        }
        Ok(scope)
    }

    /// The entry, and those that it leaves its description to.
    fn chain(&self, entry: &Entry<'a>) -> Result<Vec<(Unit<'a>, Entry<'a>)>> {
        let mut chain = vec![(self.unit, entry.clone())];
        while let Some((unit, last)) = chain.last().filter(|_| chain.len() < MAX_STEPS) {
            let link = (last.attr_value(constants::DW_AT_abstract_origin))
                .or(last.attr_value(constants::DW_AT_specification));
            let Some(at) = link.and_then(|it| section_offset(*unit, it)) else {
                break;
            };
            let after = self
                .units
                .partition_point(|it| it.header.offset().0 as u64 <= at);
            let unit = self.units[after.saturating_sub(1)];
            chain.push((
                unit,
                unit.entry(UnitOffset(at as usize - unit.header.offset().0))?,
            ));
        }
        Ok(chain)
    }

    fn names(&mut self, entry: &Entry<'a>) -> Result<Names> {
        let chain = self.chain(entry)?;
        let linkage = text(&chain, constants::DW_AT_linkage_name)
            .or_else(|| text(&chain, constants::DW_AT_MIPS_linkage_name));
        let mut names = Names {
            name: text(&chain, constants::DW_AT_name)
                .or(linkage.clone())
                .unwrap_or(b"?".into()),
            linkage: linkage.unwrap_or_default(),
            parents: Vec::new(),
        };
        let (unit, declaration) = &chain[chain.len() - 1];
        let parents = match self.parents.entry(unit.header.offset().0) {
            std::collections::hash_map::Entry::Occupied(it) => it.into_mut(),
            std::collections::hash_map::Entry::Vacant(it) => it.insert(parents_in(*unit)?),
        };
        let mut at = declaration.offset();
        while let Some(&parent) = parents.get(&at) {
            let entry = unit.entry(parent)?;
            let name = text(&[(*unit, entry.clone())], constants::DW_AT_name);
            names
                .parents
                .insert(0, (entry.tag(), name.unwrap_or_default()));
            at = parent;
        }
        Ok(names)
    }

    /// An index into `.debug_addr` means nothing in another unit.
    fn without_index(&self, expression: gimli::Expression<Reader<'a>>) -> Result<Vec<u8>> {
        let mut operations = expression.operations(self.unit.encoding());
        Ok(match (operations.next(), operations.next()) {
            (Ok(Some(gimli::Operation::AddressIndex { index })), Ok(None)) => [
                &[constants::DW_OP_addr.0][..],
                &self.unit.address(index)?.to_le_bytes(),
            ]
            .concat(),
            _ => expression.0.to_vec(),
        })
    }

    fn variable(&self, entry: &Entry<'a>) -> Result<Option<Variable>> {
        let chain = self.chain(entry)?;
        let is_elsewhere = entry.attr(constants::DW_AT_declaration).is_some();
        let Some(name) = text(&chain, constants::DW_AT_name).filter(|_| !is_elsewhere) else {
            return Ok(None);
        };
        let type_at = (chain.iter())
            .find_map(|(unit, it)| section_offset(*unit, it.attr_value(constants::DW_AT_type)?));
        let mut locations = Vec::new();
        if let Some(attribute) = entry
            .attr(constants::DW_AT_location)
            .filter(|_| type_at.is_some())
        {
            if let Some(expression) = attribute.exprloc_value() {
                locations.push((EVERYWHERE, self.without_index(expression)?));
            } else if let Some(mut list) = self.unit.attr_locations(attribute.value())? {
                while let Some(it) = list.next()? {
                    locations.push((it.range, it.data.0.to_vec()));
                }
            }
        }
        Ok(Some(Variable {
            tag: entry.tag(),
            name,
            type_at,
            locations,
        }))
    }
}

fn section_offset(unit: Unit<'_>, reference: AttributeValue<Reader<'_>>) -> Option<u64> {
    match reference {
        AttributeValue::UnitRef(at) => Some((unit.header.offset().0 + at.0) as u64),
        AttributeValue::DebugInfoRef(at) => Some(at.0 as u64),
        _ => None,
    }
}

fn text<'a>(chain: &[(Unit<'a>, Entry<'a>)], name: DwAt) -> Option<Vec<u8>> {
    (chain.iter())
        .find_map(|(unit, it)| Some(unit.attr_string(it.attr_value(name)?).ok()?.to_vec()))
}

fn parents_in(unit: Unit<'_>) -> Result<Parents> {
    use constants::{
        DW_TAG_class_type, DW_TAG_namespace, DW_TAG_structure_type, DW_TAG_subprogram,
        DW_TAG_union_type,
    };
    let (mut raw, mut parents, mut open) =
        (unit.entries_raw(None)?, Parents::default(), Vec::new());
    while !raw.is_empty() {
        let offset = raw.next_offset();
        let Some(abbreviation) = raw.read_abbreviation()? else {
            open.pop();
            continue;
        };
        raw.skip_attributes(abbreviation.attributes())?;
        let tag = abbreviation.tag();
        let qualifies = [
            DW_TAG_namespace,
            DW_TAG_class_type,
            DW_TAG_structure_type,
            DW_TAG_union_type,
        ]
        .contains(&tag);
        if let Some(&Some(parent)) = open
            .last()
            .filter(|_| qualifies || tag == DW_TAG_subprogram)
        {
            parents.insert(offset, parent);
        }
        open.extend(
            abbreviation
                .has_children()
                .then_some(qualifies.then_some(offset)),
        );
    }
    Ok(parents)
}
