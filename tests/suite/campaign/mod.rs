//! A differential campaign over the options of compilers and linkers. A slice runs with the suite;
//! `scripts/options-campaign.sh` asks for more.

mod build;
mod check;
mod options;
mod subjects;

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs, thread};

use fastrand::Rng;
use gimli::UnwindSection;
use object::{Object, ObjectSection};

use self::build::{Case, LIBRARY, Linked};
use self::check::{Runner, Verdict};
use self::subjects::Subjects;
use crate::support::*;

const BUILDS_IN_SLICE: usize = 60;

pub fn trials() -> Vec<Trial> {
    vec![trial("campaign::options", run)]
}

#[derive(Default)]
struct Totals {
    /// The hashes of the inputs so far. An option that changes nothing makes no new build.
    seen: HashSet<blake3::Hash>,
    same: usize,
    poisoned: usize,
    moved: usize,
    by_tool: BTreeMap<String, usize>,
    options: HashSet<String>,
    not_counted: BTreeMap<String, usize>,
    refused: usize,
    differences: Vec<String>,
}

struct Campaign {
    dir: PathBuf,
    subjects: Subjects,
    host: PathBuf,
    totals: Mutex<Totals>,
}

fn run(dir: &Path) {
    let number = |name| {
        env::var(name)
            .ok()
            .map(|it| it.parse::<usize>().expect(name))
    };
    let campaign = Campaign {
        dir: dir.to_owned(),
        subjects: Subjects::new(dir),
        host: host(dir),
        totals: Mutex::default(),
    };
    let (wanted, only) = (
        number("RESTITCH_CAMPAIGN_BUILDS"),
        number("RESTITCH_CAMPAIGN_CASE"),
    );
    let next = AtomicUsize::new(0);
    let work = || {
        let builds = wanted.unwrap_or(BUILDS_IN_SLICE);
        while campaign.totals.lock().unwrap().builds() < builds && next.load(Relaxed) < builds {
            campaign.case(next.fetch_add(1, Relaxed));
        }
    };
    match (only, wanted) {
        (Some(case), _) => campaign.case(case),
        (None, None) => work(),
        (None, Some(_)) => thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().unwrap().get() {
                scope.spawn(work);
            }
        }),
    }

    let totals = campaign.totals.into_inner().unwrap();
    let summary = totals.summary();
    if wanted.or(only).is_some() {
        println!("\n{summary}");
    }
    assert!(
        totals.differences.is_empty(),
        "{}",
        totals.differences.join("\n")
    );
    // Refusing everything, or moving nothing, would show no difference either.
    let is_thorough = totals.same >= wanted.unwrap_or(BUILDS_IN_SLICE)
        && totals.refused <= totals.same / 5
        && totals.poisoned >= totals.same * 2 / 3
        && totals.moved >= totals.same * 2;
    assert!(
        is_thorough || only.is_some(),
        "too little was tested:\n{summary}"
    );
}

/// A program whose `main` is in a library.
fn host(dir: &Path) -> PathBuf {
    let (source, host) = (dir.join("main.c"), dir.join("host"));
    fs::write(&source, "int main(void) { return 1; }").unwrap();
    cmd!["gcc", "-shared", "-fPIC", source, "-o", dir.join(LIBRARY)].text();
    cmd!["gcc", "-L", dir, "-lours", "-o", host].text();
    host
}

impl Campaign {
    fn case(&self, number: usize) {
        let mut random = Rng::with_seed(seed_of(&format!("campaign {number}")));
        let dir = self.dir.join(number.to_string());
        fs::create_dir(&dir).unwrap();
        let subject = self.subjects.draw(number, &mut random);
        let mut is_sound = true;
        match Case::compile(&dir, number, &subject, &mut random) {
            None => self.not_counted("rejected by the compiler"),
            Some(case) if case.may_deadlock() => self.not_counted("the input may hang"),
            Some(case) => {
                for index in 0..case.links() {
                    let (folder, mut random) = (dir.join(index.to_string()), random.fork());
                    fs::create_dir(&folder).unwrap();
                    let runner = Runner {
                        host: &self.host,
                        arguments: subject.arguments,
                        dir: &dir,
                        training: random.u8(1..6),
                    };
                    match case.link(index, &folder, &mut random) {
                        None => self.not_counted("rejected by the linker"),
                        Some(linked) => is_sound &= self.builds(number, &linked, &runner, random),
                    }
                }
            }
        }
        if is_sound {
            fs::remove_dir_all(dir).unwrap();
        }
    }

    /// Checks a file as it is and stripped. Returns whether there was no difference.
    fn builds(&self, number: usize, linked: &Linked, runner: &Runner, mut random: Rng) -> bool {
        let Some(expected) = runner.expected(&linked.file) else {
            self.not_counted("the input does not run");
            return true;
        };
        if hides_an_fde(&fs::read(&linked.file).unwrap()) == Some(true) {
            self.not_counted("the linker's unwind index hides an entry");
            return true;
        }
        let folder = linked.file.parent().unwrap().with_extension("stripped");
        fs::create_dir(&folder).unwrap();
        let stripped = folder.join(linked.file.file_name().unwrap());
        cmd!["strip", linked.file, "-o", stripped].outcome();

        let mut is_sound = true;
        for (input, note) in [(&linked.file, ""), (&stripped, ", stripped")] {
            let seed = random.u64(..);
            if input == &stripped && runner.printed(input).as_ref() != Some(&expected) {
                self.not_counted("the input does not run");
                continue;
            }
            let hash = blake3::hash(&fs::read(input).unwrap());
            if !self.totals.lock().unwrap().seen.insert(hash) {
                self.not_counted("the same bytes as another");
                continue;
            }
            let verdict = catch_failure(|| runner.check(input, &linked.own, &expected, seed));
            let mut totals = self.totals.lock().unwrap();
            match verdict {
                Ok(verdict) => totals.add(verdict, &linked.description),
                Err(failure) => {
                    let line = format!("case {number}: {}{note}", linked.description);
                    // At once, since a campaign is long.
                    println!("{line}\n{failure}\n");
                    totals.differences.push(line);
                    is_sound = false;
                }
            }
        }
        is_sound
    }

    fn not_counted(&self, why: &str) {
        let mut totals = self.totals.lock().unwrap();
        *totals.not_counted.entry(why.to_owned()).or_default() += 1;
    }
}

impl Totals {
    fn builds(&self) -> usize {
        self.same + self.differences.len()
    }

    fn add(&mut self, verdict: Verdict, description: &str) {
        match verdict {
            Verdict::Same { moved, is_poisoned } => {
                self.same += 1;
                self.moved += moved;
                self.poisoned += usize::from(is_poisoned);
                let words = || description.split_whitespace();
                let linker = words().filter_map(|it| it.strip_prefix("-fuse-ld="));
                for tool in words().take(1).chain(linker) {
                    *self.by_tool.entry(tool.to_owned()).or_default() += 1;
                }
                self.options
                    .extend(words().filter(|it| it.starts_with('-')).map(str::to_owned));
            }
            Verdict::Refused(message) => {
                self.refused += 1;
                *self
                    .not_counted
                    .entry(format!("refused with \"{message}\""))
                    .or_default() += 1;
            }
        }
    }

    fn summary(&self) -> String {
        let mut text = format!(
            "{} distinct builds, {} with a difference\n\
             {} also ran poisoned; training moved {} functions; {} distinct options\n\
             by tool: {:?}\n",
            self.builds(),
            self.differences.len(),
            self.poisoned,
            self.moved,
            self.options.len(),
            self.by_tool
        );
        for (why, count) in &self.not_counted {
            writeln!(text, "not counted, {why}: {count}").unwrap();
        }
        text
    }
}

/// Of several FDEs with one start, lld lists only the first. If that is empty, the input cannot be
/// unwound there, and the output can. It also misplaces code that lies on both sides of the index.
fn hides_an_fde(bytes: &[u8]) -> Option<bool> {
    let file = object::File::parse(bytes).ok()?;
    let [index, frames] = [".eh_frame_hdr", ".eh_frame"].map(|it| file.section_by_name(it));
    let (index, frames) = (index?, frames?);
    let words = index.data().ok()?.get(12..)?.as_chunks().0;
    let table = Vec::from_iter(
        words
            .as_chunks()
            .0
            .iter()
            .map(|it: &[_; 2]| it.map(i32::from_le_bytes)),
    );
    let section = gimli::EhFrame::new(frames.data().ok()?, gimli::LittleEndian);
    let bases = gimli::BaseAddresses::default().set_eh_frame(frames.address());
    let is_empty = |fde: i32| {
        let at = (index.address().wrapping_add_signed(fde.into())).wrapping_sub(frames.address());
        let offset = gimli::EhFrameOffset(at as usize);
        let fde = section.fde_from_offset(&bases, offset, gimli::EhFrame::cie_from_offset);
        fde.is_ok_and(|it| it.len() == 0)
    };
    Some(
        !table.is_sorted_by_key(|it| it[0])
            || table
                .chunk_by(|a, b| a[0] == b[0])
                // Of several entries for one address, the unwinder finds the last.
                .any(|it| is_empty(it[it.len() - 1][1])),
    )
}
