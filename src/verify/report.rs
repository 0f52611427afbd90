//! The verdict, in terms that a user can look up with `restitch dump`.

use std::fmt;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::code::Code;
use super::inventory::Inventory;
use super::mismatch::Mismatch;
use crate::base::error::{Error, Result};
use crate::base::ids::Addr;
use crate::format::elf::symbols::name_by_address;
use crate::x86::Flow;

/// What was compared. The counts are all zero if a difference was found.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Report {
    /// The first difference. Without one, the output does what the input does.
    pub(crate) difference: Option<Difference>,
    /// The first difference in each function at fault, `difference` among them if it lies in one.
    pub(crate) functions_at_fault: Vec<Fault>,
    pub(crate) instructions: usize,
    pub(crate) patches: usize,
    pub(crate) retargeted_branches: usize,
    pub(crate) tables: usize,
    pub(crate) moved_addresses: usize,
    /// New code, other than padding, that nothing leads to and no claim names.
    pub(crate) unreachable_bytes: u64,
}

#[derive(Debug, Serialize)]
pub(crate) struct Fault {
    pub(crate) function: String,
    /// In the input, inside the function.
    pub(crate) address: Addr,
    pub(crate) description: String,
}

#[derive(Debug, Serialize)]
pub(crate) struct Difference {
    pub(crate) function: Option<String>,
    pub(crate) block: Option<u64>,
    pub(crate) input_address: Option<Addr>,
    pub(crate) output_address: Option<Addr>,
    /// The branch, table entry or patch that leads there.
    pub(crate) reached_from: Option<Origin>,
    pub(crate) description: String,
}

#[derive(Debug, Serialize)]
pub(crate) struct Origin {
    pub(crate) function: Option<String>,
    pub(crate) block: Option<u64>,
    pub(crate) input_address: Addr,
    pub(crate) output_address: Addr,
}

impl Report {
    pub(super) fn rejecting(
        mismatch: Mismatch,
        inventory: &Inventory<'_>,
        code: &Code<'_>,
    ) -> Self {
        let names = Names::new(inventory);
        let mut seen = FxHashSet::default();
        let faults = std::iter::chain([&mismatch], &mismatch.others).filter_map(|mismatch| {
            let from = mismatch.from.map(|from| from.old);
            let mut suspects = [mismatch.culprit, mismatch.old, from].into_iter().flatten();
            let address = suspects.find(|&it| inventory.extent(it).is_some())?;
            let start = inventory.function_start(address)?;
            seen.insert(start).then(|| Fault {
                function: names.of(start),
                address,
                description: mismatch.what.clone(),
            })
        });
        Self {
            functions_at_fault: faults.collect(),
            difference: Some(Difference::new(mismatch, inventory, &names, code)),
            ..Self::default()
        }
    }

    /// An address inside each function at fault. Empty if the difference concerns no function.
    pub(crate) fn addresses_at_fault(&self) -> Vec<Addr> {
        Vec::from_iter(self.functions_at_fault.iter().map(|fault| fault.address))
    }

    /// Turns a difference into an error.
    pub(crate) fn check(&self) -> Result<()> {
        let Some(difference) = &self.difference else {
            return Ok(());
        };
        let mut message = format!("the output may not do what the input does: {difference}");
        let is_named = |fault: &Fault| difference.function.as_ref() == Some(&fault.function);
        if !self.functions_at_fault.iter().all(is_named) {
            message += "\n  the functions at fault:";
            for fault in &self.functions_at_fault {
                let name = fault.function.escape_debug();
                message += &format!("\n    {name}: {}", fault.description);
            }
        }
        Err(Error::CheckFailed(message))
    }
}

/// The name of each function that has one, by its start.
struct Names<'data>(FxHashMap<Addr, &'data [u8]>);

impl<'data> Names<'data> {
    fn new(inventory: &Inventory<'data>) -> Self {
        let symbols = std::iter::chain(&inventory.symbols, &inventory.dynamic_symbols);
        let functions = symbols.filter(|it| it.is_function() && it.is_defined());
        Self(functions.rev().map(|it| (it.address, it.name)).collect())
    }

    fn of(&self, start: Addr) -> String {
        match self.0.get(&start) {
            Some(name) => String::from_utf8_lossy(name).into_owned(),
            None => name_by_address(start),
        }
    }
}

/// A difference is left to the error that `check` gives.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.difference.is_some() {
            return Ok(());
        }
        writeln!(f, "the output does what the input does")?;
        let counts = [
            ("instructions", self.instructions),
            ("entry patches", self.patches),
            ("retargeted branches", self.retargeted_branches),
            ("jump tables", self.tables),
            ("moved addresses", self.moved_addresses),
        ];
        let counts = counts.map(|(what, count)| format!("{what} {count}"));
        writeln!(f, "checked: {}", counts.join(", "))
    }
}

impl Difference {
    fn new(
        mismatch: Mismatch,
        inventory: &Inventory<'_>,
        names: &Names<'_>,
        code: &Code<'_>,
    ) -> Self {
        let locate = |address: Option<Addr>| {
            address
                .and_then(|it| locate(it, inventory, names, code))
                .unzip()
        };
        let (function, block) = locate(mismatch.old);
        Self {
            function,
            block,
            input_address: mismatch.old,
            output_address: mismatch.new,
            reached_from: mismatch.from.map(|from| {
                let (function, block) = locate(Some(from.old));
                Origin {
                    function,
                    block,
                    input_address: from.old,
                    output_address: from.new,
                }
            }),
            description: mismatch.what,
        }
    }
}

/// The name of the function that holds `address`, and the id of the block.
fn locate(
    address: Addr,
    inventory: &Inventory<'_>,
    names: &Names<'_>,
    code: &Code<'_>,
) -> Option<(String, u64)> {
    let extent = inventory.extent(address)?;
    let record = inventory.record(address);
    let start = inventory.function_start(address)?;
    let name = names.of(start);
    let mut blocks = (record.iter())
        .flat_map(|it| &it.ranges)
        .flat_map(|it| &it.blocks);
    if let Some(block) = blocks.find(|block| block.span.contains(address)) {
        return Some((name, block.id.into()));
    }
    let leaders = code.decode(extent).flat_map(|it| match it.flow {
        Flow::Branch(_, target) => [Some(target), Some(it.end())],
        _ => [
            None,
            (it.flow.is_barrier() || it.is_trap()).then(|| it.end()),
        ],
    });
    let leader = leaders.flatten().filter(|&it| it <= address).max();
    Some((name, leader.unwrap_or(start).max(start) - start))
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = |function: &Option<String>,
                     block: Option<u64>,
                     old: Option<Addr>,
                     new: Option<Addr>| {
            let parts = [
                function
                    .as_ref()
                    .map(|name| format!("function {}", name.escape_debug())),
                block.map(|id| format!("block {id}")),
                old.map(|address| format!("input {address}")),
                new.map(|address| format!("output {address}")),
            ];
            Vec::from_iter(parts.into_iter().flatten()).join(", ")
        };
        f.write_str(&self.description)?;
        let at = place(
            &self.function,
            self.block,
            self.input_address,
            self.output_address,
        );
        if !at.is_empty() {
            write!(f, "\n  at {at}")?;
        }
        if let Some(from) = &self.reached_from {
            let (old, new) = (Some(from.input_address), Some(from.output_address));
            write!(
                f,
                "\n  reached from {}",
                place(&from.function, from.block, old, new)
            )?;
        }
        Ok(())
    }
}
