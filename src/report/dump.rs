//! A binary's functions, parts, blocks and edges: enough to write a profile by hand.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::OnceLock;

use rayon::prelude::*;
use serde::Serialize;

use super::{any_spelling, demangle, one_line};
use crate::base::error::{Error, Result};
use crate::base::ids::Addr;
use crate::plan::{Excerpt, Leeway};
use crate::recover::{FunctionIndex, Graph, JumpTable, Program, TableKind};
use crate::x86;

#[derive(Serialize)]
pub(crate) struct Dump {
    functions: Vec<Function>,
}

#[derive(Serialize)]
struct Function {
    name: String,
    aliases: Vec<String>,
    unit: Option<String>,
    address: Addr,
    size: u64,
    ids: &'static str,
    skipped: Option<String>,
    parts: Vec<Part>,
    tables: Vec<Table>,
    blocks: Vec<Block>,
}

#[derive(Serialize)]
struct Part {
    address: Addr,
    size: u64,
}

#[derive(Serialize)]
struct Table {
    address: Addr,
    entries: usize,
    kind: &'static str,
}

#[derive(Serialize)]
struct Block {
    id: u32,
    /// The id in the address map, where clones make that ambiguous.
    #[serde(skip_serializing_if = "Option::is_none")]
    map_id: Option<u32>,
    address: Addr,
    size: u64,
    part: usize,
    landing_pad: bool,
    clonable: bool,
    indirect_jump: bool,
    successors: Vec<u32>,
    /// The callees that an `@inline` line may name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    leaf_callees: Vec<String>,
    /// Those of which it inlines only the ways that call nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    partial_callees: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instructions: Option<Vec<Instruction>>,
}

#[derive(Serialize)]
struct Instruction {
    address: Addr,
    text: String,
}

/// The functions that a user means by `wanted`. It is an error if there are none.
pub(crate) fn find_functions(program: &Program<'_>, wanted: &str) -> Result<Vec<FunctionIndex>> {
    let mut found = program.named(wanted);
    if found.is_empty() {
        found.extend(program.function_indices().filter(|&function| {
            program
                .names(function)
                .iter()
                .any(|name| any_spelling(name, |it| it == wanted))
        }));
    }
    match found.is_empty() {
        true => Err(Error::Mismatch(format!(
            "no function is named {wanted}; `restitch dump` without --function lists them all"
        ))),
        false => Ok(found),
    }
}

impl Dump {
    /// Every function, or only those with the name `wanted`, and then with their instructions.
    pub(crate) fn new(program: &Program<'_>, wanted: Option<&str>) -> Result<Self> {
        let chosen = match wanted {
            Some(wanted) => find_functions(program, wanted)?,
            None => program.function_indices().collect(),
        };
        let units = program.unit_names()?;
        let known = vec![OnceLock::new(); program.functions.len()];
        let functions = chosen.into_par_iter().map(|function| {
            let graph = program.graph(function);
            let has_compiler_ids = graph
                .as_ref()
                .map_or(program.functions[function].record.is_some(), |graph| {
                    graph.has_compiler_ids
                });
            Function {
                name: program.name(function).into(),
                aliases: program
                    .names(function)
                    .iter()
                    .skip(1)
                    .map(|alias| alias.to_string())
                    .collect(),
                unit: units[function].as_deref().map(str::to_owned),
                address: program.functions[function].entry,
                size: program.spans(function).map(|span| span.size()).sum(),
                ids: if has_compiler_ids { "map" } else { "offset" },
                skipped: graph.as_ref().err().map(ToString::to_string),
                parts: program
                    .spans(function)
                    .map(|span| Part {
                        address: span.start,
                        size: span.size(),
                    })
                    .collect(),
                tables: graph.as_ref().map(tables).unwrap_or_default(),
                blocks: graph
                    .as_ref()
                    .map(|graph| blocks(program, graph, &known, wanted.is_some()))
                    .unwrap_or_default(),
            }
        });
        Ok(Self {
            functions: functions.collect(),
        })
    }
}

fn tables(graph: &Graph<'_>) -> Vec<Table> {
    let describe = |table: &JumpTable| Table {
        address: table.address,
        entries: table.targets.len(),
        kind: match table.kind {
            TableKind::Relative { .. } => "relative",
            TableKind::Absolute => "absolute",
        },
    };
    graph.tables.iter().map(describe).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Inlinable {
    Never,
    /// If it moves too, or with `@frames.1 deferred`.
    InPart,
    /// It is a leaf.
    Whole,
}

fn inlinable(program: &Program<'_>, callee: FunctionIndex) -> Inlinable {
    let Ok(graph) = program.graph(callee) else {
        return Inlinable::Never;
    };
    let has_excerpt = |leeway| Excerpt::of(&program.image, &graph, None, leeway).is_some();
    match has_excerpt(Leeway::ALL) {
        true if has_excerpt(Leeway::NONE) => Inlinable::Whole,
        true => Inlinable::InPart,
        false => Inlinable::Never,
    }
}

fn blocks(
    program: &Program<'_>,
    graph: &Graph<'_>,
    known: &[OnceLock<Inlinable>],
    with_instructions: bool,
) -> Vec<Block> {
    let mut mapped = graph
        .record
        .iter()
        .flat_map(|record| record.blocks())
        .filter(|_| !graph.has_compiler_ids);
    let callees = |block, kind| {
        let callees = graph
            .calls_in(block)
            .iter()
            .filter_map(|call| program.function_with_entry(call.target?));
        let names: BTreeSet<_> = callees
            .filter(|&callee| {
                *known[callee.index()].get_or_init(|| inlinable(program, callee)) == kind
            })
            .map(|callee| program.name(callee))
            .collect();
        names.into_iter().map(String::from).collect()
    };
    (graph.blocks.iter().zip(graph.block_indices()))
        .map(|(block, index)| Block {
            leaf_callees: callees(index, Inlinable::Whole),
            partial_callees: callees(index, Inlinable::InPart),
            id: block.id.0,
            map_id: mapped.next().map(|mapped| mapped.id),
            address: block.span.start,
            size: block.span.size(),
            part: block.range,
            landing_pad: block.is_landing_pad,
            clonable: block.is_clonable(),
            indirect_jump: block.has_indirect_jump,
            successors: block
                .successors
                .iter()
                .map(|&successor| graph.blocks[successor].id.0)
                .collect(),
            instructions: with_instructions.then(|| {
                let lines = x86::disassemble(program.image.bytes(block.span), block.span.start);
                lines
                    .into_iter()
                    .map(|(address, text)| Instruction {
                        address,
                        text: with_callee(program, graph, address, text),
                    })
                    .collect()
            }),
        })
        .collect()
}

fn with_callee(program: &Program<'_>, graph: &Graph<'_>, address: Addr, text: String) -> String {
    let call = graph
        .calls
        .binary_search_by_key(&address, |call| call.span.start)
        .ok();
    match call.and_then(|call| program.function_with_entry(graph.calls[call].target?)) {
        Some(callee) => format!("{text} <{}>", program.name(callee)),
        None => text,
    }
}

impl fmt::Display for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.functions
            .iter()
            .try_for_each(|function| writeln!(f, "{function}"))
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids = if self.ids == "map" {
            "ids from the address map"
        } else {
            "ids are byte offsets"
        };
        writeln!(
            f,
            "function {}: {} bytes, {ids}",
            one_line(&self.name),
            self.size
        )?;
        let aliases = (!self.aliases.is_empty()).then(|| self.aliases.join(" "));
        let details = [
            ("demangled", &demangle(&self.name)),
            ("aliases", &aliases),
            ("unit", &self.unit),
            ("cannot be moved", &self.skipped),
        ];
        for (label, value) in details {
            value
                .iter()
                .try_for_each(|value| writeln!(f, "  {label}: {}", one_line(value)))?;
        }
        for table in &self.tables {
            writeln!(
                f,
                "  {} table at {}: {} entries",
                table.kind, table.address, table.entries
            )?;
        }
        let mut blocks = self.blocks.iter().peekable();
        for (number, part) in self.parts.iter().enumerate() {
            writeln!(
                f,
                "  part {number} at {}: {} bytes",
                part.address, part.size
            )?;
            while let Some(block) = blocks.next_if(|block| block.part == number) {
                block.fmt(f)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "    block {} at {}: {} bytes",
            self.id, self.address, self.size
        )?;
        self.map_id
            .iter()
            .try_for_each(|id| write!(f, ", copy of {id}"))?;
        let marks = [
            (self.landing_pad, "landing pad"),
            (!self.clonable, "not clonable"),
            (self.indirect_jump, "indirect jump"),
        ];
        marks
            .iter()
            .filter(|(is_set, _)| *is_set)
            .try_for_each(|(_, mark)| write!(f, ", {mark}"))?;
        self.leaf_callees
            .iter()
            .try_for_each(|callee| write!(f, ", calls leaf {}", one_line(callee)))?;
        (self.partial_callees.iter())
            .try_for_each(|callee| write!(f, ", may inline part of {}", one_line(callee)))?;
        for (position, successor) in self.successors.iter().enumerate() {
            write!(f, "{} {successor}", if position == 0 { " ->" } else { "" })?;
        }
        writeln!(f)?;
        self.instructions.iter().flatten().try_for_each(|line| {
            writeln!(f, "      {:8x}  {}", line.address.0, one_line(&line.text))
        })
    }
}
