//! Disassembly in which no address appears, so that moving code does not change it.

use super::build::Build;
use super::placed::{Placed, PlacedBlock};
use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::Symbol;
use crate::profiling::stale::names::symbol_at;
use crate::x86::{self, FieldKind, Flow};

const LONGEST_STRING: usize = 24;
const LONGEST_PADDING: u64 = 64;

pub(super) struct Lister<'a, 'data> {
    build: &'a Build<'a, 'data>,
    /// By address.
    objects: Vec<&'a Symbol<'data>>,
}

impl<'a, 'data> Lister<'a, 'data> {
    pub(super) fn new(build: &'a Build<'a, 'data>) -> Self {
        let image = &build.program().image;
        let mut objects: Vec<_> = (image.symbols.iter().chain(&image.dynamic_symbols))
            .filter(|it| it.is_defined() && !it.is_function() && it.size > 0)
            .collect();
        objects.sort_by_key(|symbol| (symbol.address, symbol.name));
        Self { build, objects }
    }

    pub(super) fn add_instructions(
        &self,
        placed: &mut Placed,
        is_wanted: impl Fn(&PlacedBlock) -> bool,
    ) {
        let with_bytes = placed.blocks.iter().filter(|block| block.size > 0);
        let mut starts: Vec<_> = with_bytes
            .map(|block| (block.span(), block.label()))
            .collect();
        starts.sort_unstable();
        let image = &self.build.own.image;
        let entry = placed.address;
        // A copy starts at its first instruction that does something.
        let past_padding = |target: Addr| {
            let next = starts.get(starts.partition_point(|it| it.0.end <= target));
            let gap = next.map(|it| Span::new(target, it.0.start.max(target)));
            let gap = gap.filter(|it| it.size() <= LONGEST_PADDING);
            let gap = gap.filter(|&it| image.decode(it).all(|it| it.flow == Flow::Nop));
            gap.map_or(target, |it| it.end)
        };
        let name = |target: Addr, is_branch: bool| {
            let target = if is_branch {
                past_padding(target)
            } else {
                target
            };
            let at = starts.partition_point(|(span, _)| span.end <= target);
            match starts.get(at).filter(|(span, _)| span.contains(target)) {
                Some((span, label)) if is_branch || target != entry => {
                    format!("<{label}{}>", offset(target - span.start))
                }
                _ => self.name(target),
            }
        };
        for block in placed.blocks.iter_mut().filter(|it| is_wanted(it)) {
            let texts = x86::disassemble(image.bytes(block.span()), block.address);
            let code = image.decode(block.span()).zip(texts);
            let lines = code
                .filter(|(it, _)| it.flow != Flow::Nop)
                .map(|(it, (_, mut text))| {
                    let mut replace = |target: Addr, name: String| {
                        text = text.replacen(&target.to_string(), &name, 1);
                    };
                    match it.flow {
                        Flow::Branch(_, target) => replace(target, name(target, true)),
                        Flow::Call(target) => replace(target, name(target, false)),
                        _ => {}
                    }
                    for field in it.operands() {
                        let base = if field.kind == FieldKind::Relative {
                            "(%rip)"
                        } else {
                            ""
                        };
                        replace(field.target, name(field.target, false) + base);
                    }
                    text
                });
            block.instructions = lines.collect();
        }
    }

    fn name(&self, target: Addr) -> String {
        let target = (self.build.rewrite.as_ref()).map_or(target, |it| it.old_address(target));
        let (program, file) = (self.build.program(), self.build.own.image.file);
        let object = self.objects[..self.objects.partition_point(|it| it.address <= target)].last();
        if let Some(object) = object.filter(|it| it.span().contains(target)) {
            let name = String::from_utf8_lossy(object.name);
            return format!("<{name}{}>", offset(target - object.address));
        }
        if let Some(name) = symbol_at(program, target) {
            return format!("<{name}>");
        }
        if program.image.is_code(target) {
            return "<code>".into();
        }
        let is_constant = (file.load_holding(Span::sized(target, 1)))
            .is_some_and(|load| !load.flags.contains(object::elf::PF_W));
        // A jump table's first entry is small, so it has a zero or 0xff in its upper bytes.
        let bytes = file.bytes_from(target).iter().take(LONGEST_STRING + 1);
        let text: Vec<u8> = bytes.copied().take_while(|&byte| byte != 0).collect();
        let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
        match is_constant && text.len() >= 4 && text.iter().all(is_text) {
            true if text.len() > LONGEST_STRING => {
                format!("<\"{}...\">", text[..LONGEST_STRING].escape_ascii())
            }
            true => format!("<\"{}\">", text.escape_ascii()),
            false => "<data>".into(),
        }
    }
}

fn offset(bytes: u64) -> String {
    match bytes {
        0 => String::new(),
        _ => format!("+{bytes:#x}"),
    }
}
