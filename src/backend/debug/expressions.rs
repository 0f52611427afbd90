//! The references to entries and to functions that hide in DWARF expressions.

use gimli::{Encoding, Operation, Reader as _, constants};

use super::buffer::{Buffer, Field, Link, Target};
use crate::format::elf::{Reader, reader};

/// Appends an expression, to be corrected when the entries that it names have their places.
pub(super) fn copy(out: &mut Buffer, expression: &[u8], encoding: Encoding) {
    find_links(expression, out.bytes.len(), encoding, &mut out.links);
    out.bytes.extend(expression);
}

/// Adds a link for each reference in an expression that is stored `at` some offset.
pub(super) fn find_links(expression: &[u8], at: usize, encoding: Encoding, links: &mut Vec<Link>) {
    if !expression.iter().any(|&byte| can_refer(gimli::DwOp(byte))) {
        return;
    }
    let whole = reader(expression);
    let mut rest = whole;
    // Nothing can be known behind an operation that is not, and no debugger could evaluate it.
    while !rest.is_empty() {
        let Ok(Some((operand, width, target))) =
            step(&mut rest, encoding).inspect_err(|_| rest.empty())
        else {
            continue;
        };
        let mut end = operand;
        let value = match width {
            Some(width) => end.read_uint(width.into()),
            None => end.read_uleb128(),
        };
        if let Ok(value @ 1..) = value {
            links.push(Link {
                field: Field {
                    at: at + operand.offset_from(whole),
                    width: end.offset_from(operand) as u8,
                    is_uleb: width.is_none(),
                },
                target: target(value),
            });
        }
    }
}

/// Most expressions have no such byte, and need not be parsed.
fn can_refer(opcode: gimli::DwOp) -> bool {
    use constants::{DW_OP_addr, DW_OP_call2, DW_OP_entry_value, DW_OP_stack_value};
    opcode == DW_OP_addr
        || opcode >= DW_OP_call2 && opcode != DW_OP_stack_value && opcode != DW_OP_entry_value
}

/// Where a reference starts, its width unless it is a LEB128, and what its value means.
type Reference<'a> = (Reader<'a>, Option<u8>, fn(u64) -> Target);

/// Passes one operation, and returns its reference if it has one.
fn step<'a>(rest: &mut Reader<'a>, encoding: Encoding) -> gimli::Result<Option<Reference<'a>>> {
    let mut operand = *rest;
    let opcode = gimli::DwOp(operand.read_u8()?);
    if matches!(
        opcode,
        constants::DW_OP_entry_value | constants::DW_OP_GNU_entry_value
    ) {
        // Its operand is an expression, which is walked as if it stood here.
        operand.skip_leb128()?;
        *rest = operand;
        return Ok(None);
    }
    let word = encoding.format.word_size();
    let (width, target): (_, fn(u64) -> Target) = match Operation::parse(rest, encoding)? {
        Operation::Address { .. } => (Some(encoding.address_size), Target::Pointer),
        Operation::ImplicitPointer { .. } if encoding.version == 2 => {
            (Some(encoding.address_size), Target::InSection)
        }
        Operation::ImplicitPointer { .. } | Operation::VariableValue { .. } => {
            (Some(word), Target::InSection)
        }
        Operation::ParameterRef { .. } => (Some(4), Target::InUnit),
        Operation::Call { .. } => match opcode {
            constants::DW_OP_call2 => (Some(2), Target::InUnit),
            constants::DW_OP_call4 => (Some(4), Target::InUnit),
            _ => (Some(word), Target::InSection),
        },
        Operation::TypedLiteral { .. }
        | Operation::Convert { .. }
        | Operation::Reinterpret { .. } => (None, Target::InUnit),
        Operation::RegisterOffset { base_type, .. } if base_type.0 != 0 => {
            operand.skip_leb128()?;
            (None, Target::InUnit)
        }
        Operation::Deref { base_type, .. } if base_type.0 != 0 => {
            operand.skip(1)?;
            (None, Target::InUnit)
        }
        _ => return Ok(None),
    };
    Ok(Some((operand, width, target)))
}
