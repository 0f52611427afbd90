//! The programs that the campaign builds. With `TRAINING` set, each takes other and fewer paths.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::{env, fs};

use fastrand::Rng;

use super::options::Tool;
use crate::programs::Declaration;
use crate::support::*;

/// Making a Csmith program costs more than building it, so each serves the cases of a whole stretch.
const CASES_PER_CSMITH_PROGRAM: usize = 48;
const CASES_PER_RUST_CASE: usize = 40;

pub struct Subject {
    pub sources: Vec<PathBuf>,
    pub compiler: Tool,
    /// What it needs, whatever else is drawn.
    pub flags: Vec<String>,
    /// Patterns for the functions whose old bodies may rightly run.
    pub may_stay: Vec<String>,
    pub arguments: &'static [&'static str],
}

pub struct Subjects {
    dir: PathBuf,
    samples: Vec<Declaration>,
    csmith: Mutex<BTreeMap<usize, Arc<OnceLock<PathBuf>>>>,
}

impl Subjects {
    pub fn new(dir: &Path) -> Self {
        let is_program = |source: &PathBuf| {
            source
                .extension()
                .is_some_and(|it| it == "c" || it == "cpp")
                && fs::read_to_string(source).unwrap().contains("int main(")
        };
        let wanted = env::var("RESTITCH_CAMPAIGN_PROGRAMS").ok();
        let is_wanted = |source: &PathBuf| {
            let is_named = |name| source.file_stem().is_some_and(|it| it == name);
            wanted.as_ref().is_none_or(|it| it.split(' ').any(is_named))
        };
        let sources = files_in(&testdata("programs"))
            .into_iter()
            .filter(is_program)
            .filter(is_wanted);
        let samples = sources.map(|source| Declaration::read(&source));
        Self {
            dir: dir.to_owned(),
            samples: samples
                .filter(|it| it.words("library").is_empty())
                .collect(),
            csmith: Mutex::default(),
        }
    }

    pub fn draw(&self, case: usize, random: &mut Rng) -> Subject {
        let compiler = [Tool::Gcc, Tool::Clang][case % 2];
        let level = random
            .choice(["-O0", "-O1", "-O2", "-O2", "-O3", "-Os"])
            .unwrap();
        if case % CASES_PER_RUST_CASE == 7 {
            return Subject {
                sources: vec![testdata("programs/panics.rs")],
                compiler: Tool::Rustc,
                flags: owned(["--edition=2024", "-O", "-Cstrip=debuginfo"]),
                may_stay: Vec::new(),
                arguments: &[],
            };
        }
        if random.u8(..5) == 0 {
            return Subject {
                sources: vec![self.csmith_program(case / CASES_PER_CSMITH_PROGRAM)],
                compiler,
                flags: owned([level, "-w", "-I/usr/include/csmith"]),
                may_stay: Vec::new(),
                // It then prints the checksum after each variable.
                arguments: &["1"],
            };
        }
        let suits = |sample: &&Declaration| {
            let compilers = sample.words("compilers");
            compilers.is_empty() || compilers.contains(&compiler.name())
        };
        let sample = random
            .choice(Vec::from_iter(self.samples.iter().filter(suits)))
            .unwrap();
        let mut flags = vec![
            random.choice(sample.words("levels")).unwrap_or(level),
            "-w",
            "-DTRAINS",
        ];
        flags.extend(sample.words(&format!("{}-flags", compiler.name())));
        let variant = random.choice(sample.lines("flags")).unwrap_or_default();
        flags.extend(variant.split_whitespace());
        let others = sample.words("with").into_iter();
        let others = others.map(|name| sample.source.with_file_name(name));
        Subject {
            sources: [sample.source.clone()].into_iter().chain(others).collect(),
            compiler,
            flags: owned(flags),
            may_stay: owned(sample.words("may-stay")),
            arguments: &[],
        }
    }

    fn csmith_program(&self, number: usize) -> PathBuf {
        let cell = self
            .csmith
            .lock()
            .unwrap()
            .entry(number)
            .or_default()
            .clone();
        let make = || {
            let source = self.dir.join(format!("csmith{number}.c"));
            let mut random = Rng::with_seed(seed_of(&format!("campaign program {number}")));
            while !generate(&source, &mut random) {}
            source
        };
        cell.get_or_init(make).clone()
    }
}

fn owned<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    words.into_iter().map(str::to_owned).collect()
}

/// Some programs never end, and some have hardly any code. Returns whether this one is of use.
fn generate(source: &Path, random: &mut Rng) -> bool {
    let seed = random.u32(..).to_string();
    let mut csmith = cmd![
        "csmith",
        "--seed",
        seed,
        "--max-funcs",
        "3",
        "--max-block-depth",
        "4"
    ];
    let text = csmith.current_dir(source.parent().unwrap()).text();
    if !(12_000..60_000).contains(&text.len()) {
        return false;
    }
    // Its only input is the first values of its variables.
    let change = |line: &str| {
        let ["static", kind, name, "=", ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_number = kind.ends_with("_t") && name.starts_with("g_") && !name.contains('[');
        is_number.then(|| format!("{name} = !{name}; "))
    };
    let changes = String::from_iter(text.lines().filter_map(change));
    let start = "platform_main_begin();";
    let changed = format!(
        "extern char *getenv(const char *); if (getenv(\"TRAINING\")) {{ {changes}}} {start}"
    );
    fs::write(source, text.replace(start, &changed)).unwrap();

    let probe = source.with_extension("");
    cmd!["gcc", "-w", "-I/usr/include/csmith", source, "-o", probe].text();
    // A limit on processor time, unlike one on the clock, does not depend on the machine's load.
    let ends = |variable| {
        let mut command = cmd!["prlimit", "--cpu=1", probe];
        command.env(variable, "1").outcome().status.success()
    };
    ends("TRAINING") && ends("NO_TRAINING")
}
