//! One case of the campaign: a subject compiled once, and linked in a few ways.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use object::{Object, ObjectSymbol};
use wildmatch::WildMatch;

use super::options::{LINKERS, Tool};
use super::subjects::Subject;
use crate::support::*;

pub const LIBRARY: &str = "libours.so";

pub struct Case<'a> {
    subject: &'a Subject,
    dir: &'a Path,
    number: usize,
    driver: &'static str,
    flags: Vec<String>,
    model: &'static str,
    objects: Vec<PathBuf>,
    /// The symbols that the objects define.
    names: BTreeSet<String>,
}

pub struct Linked {
    /// Named [`LIBRARY`] if even `main` is in a library.
    pub file: PathBuf,
    /// The subject's own functions whose old bodies must never run.
    pub own: BTreeSet<u64>,
    /// The options, in short.
    pub description: String,
}

impl<'a> Case<'a> {
    /// `None` if the compiler rejects what was drawn.
    pub fn compile(
        dir: &'a Path,
        number: usize,
        subject: &'a Subject,
        random: &mut Rng,
    ) -> Option<Self> {
        let is_cpp = subject.sources[0].extension().unwrap() == "cpp";
        let (driver, turn) = match (subject.compiler, is_cpp) {
            (Tool::Gcc, false) => ("gcc", number / 2),
            (Tool::Gcc, true) => ("g++", number / 2),
            (Tool::Clang, false) => ("clang-22", number / 2),
            (Tool::Clang, true) => ("clang++-22", number / 2),
            _ => ("rustc", random.usize(..)),
        };
        let drawn = subject.compiler.draw(turn, random);
        let drawn = drawn.iter().flat_map(|it| it.split(' ').map(str::to_owned));
        let mut case = Self {
            subject,
            dir,
            number,
            driver,
            flags: subject.flags.iter().cloned().chain(drawn).collect(),
            model: random.choice(["-fPIE", "-fno-pic", "-fPIC"]).unwrap(),
            objects: Vec::new(),
            names: BTreeSet::new(),
        };
        if subject.compiler == Tool::Rustc {
            return Some(case);
        }
        for (index, source) in subject.sources.iter().enumerate() {
            let object = dir.join(format!("{index}.o"));
            let mut command = case.tool();
            command
                .arg(case.model)
                .args(&case.flags)
                .arg("-c")
                .arg(source);
            made(command, &object)?;
            case.objects.push(object);
        }
        let mut listing = llvm!["llvm-nm", "--defined-only", "-j"];
        let listing = listing.args(&case.objects).outcome().stdout;
        case.names = listing.lines().chain(["main"]).map(str::to_owned).collect();
        Some(case)
    }

    /// Whatever files an option makes it write stay in the case's folder.
    fn tool(&self) -> Command {
        let mut command = limited(60, self.driver);
        command
            .current_dir(self.dir)
            .env("XDG_CACHE_HOME", self.dir)
            .env("TMPDIR", self.dir);
        command
    }

    /// A program that steps through ThreadSanitizer's runtime enters it again from the signal handler,
    /// and hangs if a lock is held just then. The input does so too, at times.
    pub fn may_deadlock(&self) -> bool {
        self.subject.sources[0].ends_with("single_step.c")
            && self.flags.iter().any(|it| it == "-fsanitize=thread")
    }

    pub fn links(&self) -> usize {
        if self.objects.is_empty() {
            1
        } else {
            LINKERS.len()
        }
    }

    /// Makes a file in `folder`, unless the linker rejects what was drawn.
    pub fn link(&self, index: usize, folder: &Path, random: &mut Rng) -> Option<Linked> {
        let linker = LINKERS[(index + self.number / 8) % LINKERS.len()];
        // A static program is mostly the C library, which is slow and always the same.
        let mode = match (self.model, random.u8(..16)) {
            ("-fno-pic", 0) => "-static",
            ("-fno-pic", _) | (_, 1..4) => "-no-pie",
            (_, 0) => "-static-pie",
            ("-fPIC", 4..13) if !self.objects.is_empty() => "-shared",
            _ => "-pie",
        };
        let drawn = linker.draw(self.number, random);
        let drawn = Vec::from_iter(drawn.iter().map(|it| format!("-Wl,{it}")));
        let choice = linker_option(linker.name());
        let options = choice.split(' ').chain(drawn.iter().map(String::as_str));

        let mut command = self.tool();
        command.args(&self.flags);
        let how = if self.objects.is_empty() {
            command
                .arg(&self.subject.sources[0])
                .arg("-Clinker-features=-lld");
            command.args(options.map(|it| format!("-Clink-arg={it}")));
            String::new()
        } else {
            command
                .args(&self.objects)
                .args([self.model, mode])
                .args(options);
            format!("{} {mode} ", self.model)
        };
        let file = folder.join(if mode == "-shared" {
            LIBRARY
        } else {
            "program"
        });
        made(command, &file)?;
        Some(Linked {
            own: self.own_functions(&file)?,
            description: format!(
                "{} {} {} {how}-fuse-ld={} {}",
                self.driver,
                self.subject.sources[0].file_name().unwrap().display(),
                self.flags.join(" "),
                linker.name(),
                drawn.join(" ")
            ),
            file,
        })
    }

    fn own_functions(&self, file: &Path) -> Option<BTreeSet<u64>> {
        let bytes = fs::read(file).unwrap();
        let file = object::File::parse(&*bytes).ok()?;
        let is_own = |name: &str| {
            let stem = name.split('.').next().unwrap();
            let mut may_stay = self.subject.may_stay.iter();
            (self.names.contains(name) || self.objects.is_empty() && name.contains("6panics"))
                && !may_stay.any(|pattern| WildMatch::new(pattern).matches(stem))
        };
        let own = file.symbols().filter(|it| it.name().is_ok_and(is_own));
        Some(own.map(|symbol| symbol.address()).collect())
    }
}

/// Some options make a tool succeed without writing anything.
fn made(mut command: Command, output: &Path) -> Option<()> {
    let status = command.arg("-o").arg(output).outcome().status;
    (status.success() && output.is_file()).then_some(())
}
