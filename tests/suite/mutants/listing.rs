//! What a program means according to LLVM's tools, as a second opinion on mutants that `verify` passes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use object::{Object, ObjectSection, ObjectSymbol};

use super::exception_table::{self, Site};
use crate::support::Run;

/// Copies of a block that ends in a call to one of these need not go on alike.
const NEVER_RETURN: [&str; 5] = ["throw", "_Unwind_Resume", "terminate", "abort", "bad_"];

const OPPOSITES: [(&str, &str); 8] = [
    ("jo", "jno"),
    ("jb", "jae"),
    ("je", "jne"),
    ("jbe", "ja"),
    ("js", "jns"),
    ("jp", "jnp"),
    ("jl", "jge"),
    ("jle", "jg"),
];

pub struct Listing {
    /// The loaded sections, by address.
    memory: BTreeMap<u64, Vec<u8>>,
    code: BTreeMap<u64, Instruction>,
    frames: BTreeMap<u64, Frame>,
    functions: Vec<u64>,
}

struct Instruction {
    /// Without a direct target, and with the address that a RIP-relative operand names.
    text: String,
    operand: Option<u64>,
    end: u64,
    /// Where control may go. A branch has the way for its canonical condition first.
    successors: Vec<u64>,
    is_silent: bool,
}

#[derive(Default)]
struct Frame {
    end: u64,
    /// The CIE's settings and any sizes of pushed arguments, which the rows leave out.
    heading: String,
    rows: BTreeMap<u64, String>,
    sites: Option<Vec<Site>>,
}

/// The heading and row; then, if there is an exception table, the call site.
type State<'a> = Option<(&'a str, &'a str, Option<Option<&'a Site>>)>;

impl Listing {
    pub fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let loaded = file.sections().filter(|it| it.address() != 0);
        let mut listing = Self {
            memory: BTreeMap::from_iter(loaded.map(|it| (it.address(), it.data().unwrap().into()))),
            code: read_code(&llvm!["llvm-objdump", "-dz", path].text()),
            frames: BTreeMap::new(),
            functions: file.symbols().map(|it| it.address()).collect(),
        };
        listing.frames = listing.read_frames(&llvm!["llvm-dwarfdump", "--eh-frame", path].text());
        listing
    }

    pub fn bytes_from(&self, address: u64) -> &[u8] {
        let section = self.memory.range(..=address).next_back();
        let rest = section.and_then(|(start, bytes)| bytes.get((address - start) as usize..));
        rest.unwrap_or_default()
    }

    fn read_frames(&self, dump: &str) -> BTreeMap<u64, Frame> {
        let (mut cies, mut frames) = (BTreeMap::<&str, String>::new(), BTreeMap::new());
        let (mut cie, mut start) = (None, 0);
        for line in dump.lines().map(str::trim) {
            let words: Vec<_> = line.split_whitespace().collect();
            match (words.as_slice(), frames.get_mut(&start)) {
                (&[offset, _, _, "CIE"], _) => cie = Some(offset),
                (&[_, _, _, "FDE", common, range], _) => {
                    let (first, end) = range[3..].split_once("...").unwrap();
                    (cie, start) = (None, hex(first));
                    let frame = Frame {
                        end: hex(end),
                        heading: cies[&common[4..]].clone(),
                        ..Frame::default()
                    };
                    frames.insert(start, frame);
                }
                (["Augmentation:" | "Personality" | "Return", ..], _) => {
                    *cies.entry(cie.unwrap()).or_default() += line;
                }
                (_, Some(frame)) if cie.is_none() => match words[..] {
                    ["LSDA", _, address] => {
                        frame.sites = Some(exception_table::read(self, hex(address), start));
                    }
                    ["DW_CFA_GNU_args_size:", size] if size != "+0" => frame.heading += size,
                    [address, ..] if address.starts_with("0x") => {
                        let (address, row) = line.split_once(": ").unwrap();
                        frame.rows.insert(hex(address), row.to_owned());
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        frames
    }

    fn state(&self, address: u64) -> State<'_> {
        let (_, frame) = self.frames.range(..=address).next_back()?;
        let (_, row) = frame.rows.range(..=address).next_back()?;
        let sites = frame.sites.as_ref();
        let site = sites.map(|sites| sites.iter().find(|site| site.code.contains(&address)));
        (address < frame.end).then_some((&frame.heading, row, site))
    }

    /// The no-ops and jumps from `address` on, and last the place where they end.
    fn way(&self, address: u64) -> Vec<u64> {
        let next = |&at: &u64| {
            let (&start, instruction) = self.code.range(..=at).next_back()?;
            // A no-op is still one without some of its prefixes.
            let skipped = self.bytes_from(start).get(..(at - start) as usize)?;
            let is_whole = skipped
                .iter()
                .all(|byte| instruction.is_padding() && matches!(byte, 0x66 | 0x2e));
            (instruction.is_silent && is_whole).then(|| instruction.successors[0])
        };
        let way = std::iter::successors(Some(address), next);
        way.take(1000).collect()
    }

    /// Whether `address` is in padding that no instruction, exception or symbol leads to.
    pub fn is_dead_padding(&self, address: u64) -> bool {
        let before = self.code.range(..=address).rev();
        let run = before.take_while(|(_, it)| it.is_padding());
        let run: Vec<_> = run.map(|(&at, it)| at..it.end).collect();
        let others = self.code.values().filter(|it| !it.is_padding());
        let successors = others.flat_map(|it| it.successors.iter().chain(&it.operand).copied());
        let sites = self
            .frames
            .values()
            .flat_map(|it| it.sites.iter().flatten());
        let mut entered = successors
            .chain(sites.filter_map(|it| it.pad))
            .chain(self.functions.iter().copied());
        run.first().is_some_and(|last| last.contains(&address))
            && !entered.any(|at| run.iter().any(|it| it.contains(&at)))
    }

    /// Why `mutant` may not do what this does, if there is a reason. `tables` holds the new jump tables.
    pub fn difference(&self, mutant: &Self, tables: &Range<u64>) -> Option<String> {
        let starts = self.code.iter().filter(|(_, it)| !it.is_padding());
        let mut pending: Vec<_> = starts.map(|(&at, _)| (at, at, None)).collect();
        let operands = self.code.values().filter(|it| it.text.starts_with("lea"));
        let bases = operands.filter_map(|it| it.operand.filter(|at| tables.contains(at)));
        let bases: BTreeSet<_> = bases.collect();
        for at in tables.clone().step_by(4) {
            let target = |listing: &Self| {
                let entry = i32::from_le_bytes(*listing.bytes_from(at).first_chunk()?);
                Some(
                    bases
                        .range(..=at)
                        .next_back()?
                        .wrapping_add_signed(entry.into()),
                )
            };
            pending.extend(target(self).zip(target(mutant)).map(|(a, b)| (a, b, None)));
        }

        let mut seen = BTreeSet::new();
        while let Some(pair @ (start, mutant_start, previous)) = pending.pop() {
            if !seen.insert(pair) {
                continue;
            }
            let (way, mutant_way) = (self.way(start), mutant.way(mutant_start));
            let (&a, (&b, silent)) = (way.last()?, mutant_way.split_last()?);
            let is_alike = |a, b| alike(self.state(a), mutant.state(b));
            let stands_for_something = |&at: &u64| {
                let mut candidates = way.iter().copied().chain(previous);
                candidates.any(|it| is_alike(it, at)) || is_alike(at, at)
            };
            if let Some(at) = silent.iter().find(|at| !stands_for_something(at)) {
                return Some(format!("the jump or no-op at {at:#x} unwinds differently"));
            }
            let (old, new) = match (self.code.get(&a), mutant.code.get(&b)) {
                (None, None) if a == b => continue,
                (Some(old), Some(new)) if old.text == new.text => (old, new),
                _ => return Some(format!("the code at {a:#x} is not that at {b:#x}")),
            };
            for (a, b) in [(a, b), (old.end - 1, new.end - 1)] {
                if !is_alike(a, b) {
                    return Some(format!("{a:#x} unwinds unlike {b:#x}"));
                }
                let pads = pad(self.state(a)).zip(pad(mutant.state(b)));
                pending.extend(pads.map(|(a, b)| (a, b, None)));
            }
            let successors = std::iter::zip(&old.successors, &new.successors);
            pending.extend(successors.map(|(&old, &new)| (old, new, Some(a))));
        }
        None
    }
}

fn alike(a: State<'_>, b: State<'_>) -> bool {
    let without_addresses = |state: State<'_>| {
        let site = |site: &Site| (site.pad.is_some(), site.actions.clone());
        state.map(|it| (format!("{}{}", it.0, it.1), it.2.map(|it| it.map(site))))
    };
    without_addresses(a) == without_addresses(b)
}

fn pad(state: State<'_>) -> Option<u64> {
    state?.2??.pad
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).expect(text)
}

/// Reads lines of the form `address: bytes <tab> mnemonic <tab> operands # comment`.
fn read_code(listing: &str) -> BTreeMap<u64, Instruction> {
    let read = |line: &str| {
        let (address, rest) = line.strip_prefix(' ')?.split_once(": ")?;
        let (bytes, text) = rest.split_once('\t')?;
        let end = hex(address) + bytes.split_whitespace().count() as u64;
        Some((hex(address), Instruction::read(text, end)))
    };
    listing.lines().filter_map(read).collect()
}

impl Instruction {
    fn is_padding(&self) -> bool {
        self.text == "int3" || self.is_silent && self.text != "jmp"
    }

    fn read(line: &str, end: u64) -> Self {
        let (line, comment) = line.split_once('#').unwrap_or((line, ""));
        let (name, operands) = line.split_once('\t').unwrap_or((line, ""));
        let address_in = |text: &str| {
            let word = text.split_whitespace().next();
            word.filter(|word| word.starts_with("0x")).map(hex)
        };
        let mut instruction = Self {
            text: line.trim().to_owned(),
            operand: None,
            end,
            successors: vec![end],
            is_silent: name.starts_with("nop"),
        };
        if let Some((before, after)) = line.split_once("(%rip)") {
            let before = before.trim_end_matches(|c: char| c.is_alphanumeric() || c == '-');
            instruction.operand = address_in(comment);
            instruction.text = format!("{before}{:?}{}", instruction.operand, after.trim());
        }
        let is_transfer = name.starts_with('j') || name.starts_with("call");
        if let Some(target) = is_transfer.then(|| address_in(operands)).flatten() {
            let opposite = OPPOSITES.iter().find(|(_, negative)| *negative == name);
            instruction.text = opposite.map_or(name, |(positive, _)| positive).to_owned();
            instruction.is_silent = name == "jmp";
            instruction.successors = match name {
                "jmp" => vec![target],
                "callq" if NEVER_RETURN.iter().any(|it| operands.contains(it)) => vec![target],
                _ if opposite.is_some() => vec![end, target],
                _ => vec![target, end],
            };
        } else if ["jmp", "ret", "int3", "ud2", "hlt"]
            .iter()
            .any(|it| line.contains(it))
        {
            instruction.successors.clear();
        }
        instruction
    }
}
