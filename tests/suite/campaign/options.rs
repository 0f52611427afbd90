//! The options to draw from: those that each tool lists, and those of `campaign/options.txt`.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use fastrand::Rng;

use crate::support::*;

const CHOSEN: &str = include_str!("../../../testdata/campaign/options.txt");

/// Words of options that are for other languages or targets, or only make a tool talk or keep files.
const BESIDE_THE_POINT: &str = "\
    aarch64 amd android api apple arm blocks-runtime cache cmse color cortex crash cuda darwin \
    depend diagnos dump embed fatal fixit fork gpu help hip hlsl hvx incremental log message mips \
    module ms-compat objc offload openacc openmp pch plugin ppc print record-command remark report \
    repro riscv save-temps show spell spv stats sycl syntax time trace usage verbose version warn zos";

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Gcc,
    Clang,
    Rustc,
    Bfd,
    Gold,
    Lld,
    Mold,
}

pub const LINKERS: [Tool; 4] = [Tool::Bfd, Tool::Gold, Tool::Lld, Tool::Mold];

impl Tool {
    pub fn name(self) -> &'static str {
        ["gcc", "clang", "rustc", "bfd", "gold", "lld", "mold"][self as usize]
    }

    /// One option or a pair. The first is the tool's own at `turn`, so that a long campaign tries
    /// each of those alone or in a pair. A linker's are in the form that `-Wl,` takes.
    pub fn draw(self, turn: usize, random: &mut Rng) -> Vec<String> {
        let (listed, chosen) = (self.listed(), self.chosen());
        let own = listed[turn % listed.len()].clone();
        let mut other = || random.choice(&chosen).unwrap().to_string();
        match [other(), other()] {
            [first, _] if random.u8(..8) == 0 => vec![first],
            [first, second] => match random.u8(..7) {
                0 | 1 => vec![own],
                2 => vec![own, random.choice(listed).unwrap().clone()],
                3..6 => vec![own, first],
                _ => vec![first, second],
            },
        }
    }

    fn chosen(self) -> Vec<&'static str> {
        let family = match self {
            Self::Gcc | Self::Clang => "cc",
            Self::Rustc => "rustc",
            _ => "ld",
        };
        let lines = CHOSEN.lines().filter_map(|line| line.split_once(": "));
        let own = lines.filter(|(tool, _)| [family, self.name()].contains(tool));
        own.flat_map(|(_, options)| options.split(" | ")).collect()
    }

    /// In an order that depends on the seed.
    fn listed(self) -> &'static [String] {
        static LISTS: [OnceLock<Vec<String>>; 7] = [const { OnceLock::new() }; 7];
        LISTS[self as usize].get_or_init(|| {
            let mut options = Vec::from_iter(self.ask());
            let words = || BESIDE_THE_POINT.split(' ');
            options.retain(|option| !words().any(|word| option.contains(word)));
            assert!(options.len() > 10, "{} lists {options:?}", self.name());
            Rng::with_seed(seed_of(self.name())).shuffle(&mut options);
            options
        })
    }

    fn ask(self) -> BTreeSet<String> {
        let linker = |help: String| help.lines().flat_map(linker_options).collect();
        match self {
            Self::Gcc => {
                let kinds = ["--help=optimizers", "--help=common", "--help=target"];
                let help = cmd!["gcc", "-Q", "-O2"].args(kinds).text();
                help.lines().flat_map(gcc_options).collect()
            }
            Self::Clang => {
                let help = cmd!["clang-22", "--help"].text();
                let names = help.lines().filter_map(|line| columns(line).next());
                let is_switch = |it: &&str| is_code_option(it) && !it.contains([' ', '=', '<']);
                names.filter(is_switch).map(str::to_owned).collect()
            }
            Self::Rustc => {
                let help = cmd!["rustc", "-C", "help"].text();
                help.lines().flat_map(rustc_switches).collect()
            }
            Self::Bfd => linker(cmd!["ld.bfd", "--help"].text()),
            Self::Gold => linker(cmd!["ld.gold", "--help"].text()),
            Self::Lld => linker(llvm!["ld.lld", "--help"].text()),
            Self::Mold => linker(cmd!["mold", "--help"].text()),
        }
    }
}

fn columns(line: &str) -> impl Iterator<Item = &str> {
    let cells = line.split('\t').flat_map(|cell| cell.split("  "));
    cells.map(str::trim).filter(|cell| !cell.is_empty())
}

fn is_code_option(option: &str) -> bool {
    option.starts_with("-f") || option.starts_with("-m")
}

/// A switch in the state that it does not have, or an option with each of its values.
fn gcc_options(line: &str) -> Vec<String> {
    let mut words = line.split_whitespace();
    let Some(option) = words.next().filter(|it| is_code_option(it)) else {
        return Vec::new();
    };
    let (kind, name) = option.split_at(2);
    match (option.split_once("=["), words.next()) {
        (Some((name, values)), _) => (values.trim_end_matches(']').split('|'))
            .map(|value| format!("{name}={value}"))
            .collect(),
        _ if option.contains(['=', '<']) => Vec::new(),
        (_, Some("[enabled]")) => vec![format!("{kind}no-{name}")],
        _ => vec![option.to_owned()],
    }
}

/// The help does not say which options are switches. These take `yes` and `no`, and no path.
fn rustc_switches(line: &str) -> Vec<String> {
    let starts = [
        "force-",
        "no-",
        "link-dead",
        "jump-",
        "overflow-",
        "debug-",
        "prefer-",
        "rpath",
    ];
    let name = line
        .split_once("=val")
        .map(|it| it.0.trim_start_matches([' ', '-', 'C']));
    let name = name.filter(|name| starts.iter().any(|start| name.starts_with(start)));
    let both = |name| ["yes", "no"].map(|value| format!("-C{name}={value}"));
    name.into_iter().flat_map(both).collect()
}

/// The long options and keywords that take no value.
fn linker_options(line: &str) -> Vec<String> {
    let is_word = |it: &str| {
        it.bytes()
            .all(|it| it.is_ascii_lowercase() || b"-_".contains(&it))
    };
    let spellings = columns(line).next().unwrap_or_default().split(", ");
    let option = |spelling: &str| {
        let mut words = spelling.split(' ');
        let (first, second) = (words.next()?, words.next());
        // What follows a long option is its value in capitals, or else its description.
        let has_value = second.is_some_and(|it| it == it.to_uppercase() || it.starts_with('<'));
        match first {
            "-z" => second.filter(|it| is_word(it)).map(|it| format!("-z,{it}")),
            _ if first.starts_with("--") && is_word(first) && !has_value => Some(first.to_owned()),
            _ => None,
        }
    };
    spellings.filter_map(option).collect()
}
