//! `.debug.restitch.claims`: what a rewrite says it did, for `verify` to check against the bytes.
//!
//! The section is not loaded. It holds a `u32` version, then records of a `u32` kind and three
//! `u64`s (old address, new address, size), all little-endian.

use gimli::Reader as _;

use super::{Elf, Section, reader};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, OutAddr};

/// Every `strip` removes a section whose name starts so, and no reader of DWARF looks into it.
pub(crate) const SECTION_NAME: &str = ".debug.restitch.claims";
const EARLIER_NAME: &str = ".restitch.claims";
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ClaimKind {
    /// The code from `new` on does what the function at `old` does.
    Function = 1,
    /// The relative jump table at `new` is a copy of `size` entries from `old`.
    Table = 2,
    /// Everything that gave the label address `old` now gives `new`.
    Label = 3,
    /// Everything that gave the function address `old` now gives `new`.
    Pointer = 4,
    /// The code at `new` is a copy of the block at `old`, though nothing leads to it.
    Block = 5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Claim {
    pub(crate) kind: ClaimKind,
    pub(crate) old: Addr,
    pub(crate) new: OutAddr,
    pub(crate) size: u64,
}

impl Elf<'_> {
    /// Whether the file shows that it is an output of ours: by its claims, or once it is stripped,
    /// by hot code above its variables.
    pub(crate) fn is_rewritten(&self) -> bool {
        let variables = self
            .loads()
            .iter()
            .find(|it| it.flags.contains(object::elf::PF_W));
        self.sections.iter().any(|section| {
            is_section(section)
                || section.name.starts_with(b".text.hot")
                    && variables.is_some_and(|it| it.address < section.span.start)
        })
    }
}

pub(crate) fn is_section(section: &Section<'_>) -> bool {
    section.is_named(SECTION_NAME) || section.is_named(EARLIER_NAME)
}

pub(crate) fn write(claims: &[Claim]) -> Vec<u8> {
    let mut out = VERSION.to_le_bytes().to_vec();
    for claim in claims {
        out.extend((claim.kind as u32).to_le_bytes());
        for field in [claim.old.0, claim.new.0, claim.size] {
            out.extend(field.to_le_bytes());
        }
    }
    out
}

/// The claims of a rewritten file, or `None` if it has no such section.
pub(crate) fn read(file: &Elf<'_>) -> Result<Option<Vec<Claim>>> {
    let Some(section) = file.sections.iter().find(|it| is_section(it)) else {
        return Ok(None);
    };
    let damaged = |cause| Error::malformed(SECTION_NAME)(cause);
    let mut input = reader(section.bytes);
    let version = input.read_u32().map_err(damaged)?;
    if version != VERSION {
        return Err(Error::Unsupported(format!(
            "{SECTION_NAME} has version {version}; a newer restitch wrote this file"
        )));
    }
    let mut claims = Vec::new();
    while !input.is_empty() {
        let kind = match input.read_u32().map_err(damaged)? {
            1 => ClaimKind::Function,
            2 => ClaimKind::Table,
            3 => ClaimKind::Label,
            4 => ClaimKind::Pointer,
            5 => ClaimKind::Block,
            other => {
                return Err(Error::Malformed(format!(
                    "{SECTION_NAME}: unknown kind {other}"
                )));
            }
        };
        claims.push(Claim {
            kind,
            old: Addr(input.read_u64().map_err(damaged)?),
            new: OutAddr(input.read_u64().map_err(damaged)?),
            size: input.read_u64().map_err(damaged)?,
        });
    }
    Ok(Some(claims))
}
