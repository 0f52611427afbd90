//! Instrumenting a set's files, running the user's command on them once, and saying what it missed.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Request;
use super::processes::Ended;
use super::stage::{Stage, StandIn};
use super::witness::{self, Seen};
use crate::backend::output::Access;
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::format::elf::{Elf, MappedFile};
use crate::job::input::Input;
use crate::job::instrument::{Job, Keeper};
use crate::job::rewrite::IdleSkips;
use crate::job::skip_list::SkipList;
use crate::recover::Program;
use crate::report::InstrumentSummary;

/// A member with counters. Nothing of it stays mapped, as the command may change the file.
pub(super) struct Counting {
    pub(super) member: usize,
    pub(super) summary: InstrumentSummary,
    pub(super) counts: PathBuf,
    /// Of the input's bytes.
    pub(super) hash: blake3::Hash,
    is_library: bool,
    soname: Option<String>,
    needed: Vec<String>,
}

#[derive(Default)]
pub(super) struct Training {
    pub(super) counting: Vec<Counting>,
    /// The other members, each with the reason.
    pub(super) refused: Vec<(usize, String)>,
    pub(super) idle_skips: IdleSkips,
    pub(super) other_libraries: Vec<String>,
    pub(super) warnings: Vec<String>,
    /// Why the input may have run instead of the copy.
    bypassed: Vec<String>,
}

impl Training {
    /// `run` runs the command to its end. Afterwards the stage is clear.
    pub(super) fn run(
        request: &Request<'_>,
        stage: &Stage<'_>,
        run: impl FnOnce(&mut Command) -> io::Result<Ended>,
        timings: &mut Timings,
    ) -> Result<Self> {
        let (set, mut training, mut stand_ins) = (stage.set, Self::default(), Vec::new());
        for member in set.members.iter().filter(|it| it.is_named) {
            Elf::open(&MappedFile::open(&member.path)?)?;
        }
        check_command(request, stage)?;
        let keeper = Keeper::start()?;
        for (index, member) in set.members.iter().enumerate() {
            match training.instrument(request, stage, &keeper, index, timings) {
                Ok(stand_in) => stand_ins.push(stand_in),
                Err(Error::Unsupported(why) | Error::Malformed(why) | Error::Mismatch(why))
                    if !set.is_single() =>
                {
                    let warning = format!("{} is left as it is: {why}", member.path.display());
                    training.warnings.extend(member.is_named.then_some(warning));
                    training.refused.push((index, why));
                }
                Err(error) => return Err(set.blame(member)(error)),
            }
        }
        if let ([], [(_, why), ..]) = (&stand_ins[..], &training.refused[..]) {
            return Err(Error::Unsupported(format!(
                "none of the files can be instrumented: {why}"
            )));
        }
        stand_ins.iter().try_for_each(|it| stage.show(it))?;

        let members = || training.counting.iter().map(|it| it.member);
        let places = members().flat_map(|it| stage.places(it)).collect();
        let originals = members().filter(|_| !stage.is_in_place());
        let originals = originals
            .flat_map(|it| set.members[it].places.clone())
            .collect();
        let train = || run(&mut request.command.fill(&stage.marks));
        let (ended, seen) = timings.phase("train", || witness::watch(&places, &originals, train));
        stage.clear()?;
        let status = ended
            .map_err(|cause| request.command.not_started(cause))?
            .status;
        if !status.success() {
            // It is not run again to tell the two apart: it may do what must be done only once.
            let cause = match training.counting.iter().any(Counting::was_loaded) {
                true => {
                    "If it succeeds with the input itself, the instrumented copy made it fail: \
                         leave the function at fault alone with --skip"
                }
                false => "It counted nothing; see whether it succeeds with the input itself",
            };
            return Err(Error::CheckFailed(format!(
                "the training command failed ({status}), so nothing was written. {cause}"
            )));
        }
        training.take_note(stage, seen);
        Ok(training)
    }

    fn instrument(
        &mut self,
        request: &Request<'_>,
        stage: &Stage<'_>,
        keeper: &Keeper,
        index: usize,
        timings: &mut Timings,
    ) -> Result<StandIn> {
        let path = &stage.set.members[index].path;
        let input = Input::open(path, request.options.debug_file.as_deref())?;
        let file = input.parse(request.options.keep_appended)?;
        let program = timings.phase("load", || Program::load(&file))?;
        self.idle_skips.note(&request.options.skip, &program);
        let (output, counts) = (
            stage.private("counting"),
            stage.private(&format!("{index}.counts")),
        );
        let job = Job {
            functions: SkipList::new(&request.options.skip).others(&program),
            output: &output,
            access: Access::for_stand_in(path)?,
            counts: counts.clone(),
            keeper: Some(keeper),
            atomic: request.atomic,
        };
        let summary = job.run(&program, timings)?;
        let stand_in = stage.admit(index, &output)?;
        std::fs::remove_file(&output).map_err(Error::io("remove", &output))?;
        (file.soname().iter()).try_for_each(|name| stage.add_soname(index, name))?;
        let text = |name: &[u8]| String::from_utf8_lossy(name).into_owned();
        self.counting.push(Counting {
            member: index,
            summary,
            counts,
            hash: hash(&input.mapped),
            is_library: file.is_library(),
            soname: file.soname().map(text),
            needed: file.needed_libraries().map(text).collect(),
        });
        Ok(stand_in)
    }

    fn take_note(&mut self, stage: &Stage<'_>, seen: Seen) {
        for member in &stage.set.members {
            let is_in = |files: &BTreeSet<_>| member.places.iter().any(|it| files.contains(it));
            let what = match (is_in(&seen.ran), is_in(&seen.opened)) {
                (true, _) => "itself ran beside its instrumented copy, and that",
                (_, true) => "itself was opened during the training; if it ran, that",
                _ => continue,
            };
            self.bypassed.push(format!(
                "{} {what} was not counted; --in-place counts it however it is found",
                member.path.display()
            ));
        }
        self.warnings.extend(self.bypassed.iter().cloned());
        if let Some(pid) = seen.outliving.first() {
            self.warnings.push(format!(
                "process {pid} still runs instrumented code; let the training command stop what it starts"
            ));
        }

        // Short processes may not have been seen, but must have loaded what they name.
        let name = |path: &Path| Some(path.file_name()?.to_string_lossy().into_owned());
        let own = stage
            .set
            .members
            .iter()
            .flat_map(|it| &it.places)
            .chain(stage.set.links.keys());
        let mut known = BTreeSet::from_iter(own.filter_map(|it| name(it)));
        known.extend(self.counting.iter().filter_map(|it| it.soname.clone()));
        let found = Vec::from_iter(seen.libraries.iter().filter_map(|it| name(it)));
        let loaded = self.counting.iter().filter(|it| it.was_loaded());
        let mut others = BTreeSet::from_iter(loaded.flat_map(|it| &it.needed).cloned());
        others.retain(|it| !known.contains(it) && !found.iter().any(|file| file.starts_with(it)));
        others.extend(seen.libraries.iter().map(|it| it.display().to_string()));
        self.other_libraries = others.into_iter().collect();
    }

    /// For a training in which no function ran.
    pub(super) fn counted_nothing(&self, stage: &Stage<'_>) -> Error {
        let cause = if self.counting.iter().any(Counting::was_loaded) {
            "loaded the instrumented file, but never ran a function of it; train on a workload that uses it".into()
        } else if stage.is_in_place() {
            "never ran the instrumented file; does it start a copy from another place?".into()
        } else {
            let is_library = self.counting.iter().all(|it| it.is_library);
            format!("never ran the instrumented file; {}", advice(is_library))
        };
        let bypassed = String::from_iter(self.bypassed.iter().map(|it| format!("\n  {it}")));
        Error::CheckFailed(format!("the training command {cause}{bypassed}"))
    }
}

impl Counting {
    pub(super) fn was_loaded(&self) -> bool {
        self.counts.exists()
    }
}

pub(super) fn hash(file: &MappedFile) -> blake3::Hash {
    blake3::Hasher::new().update_rayon(file.bytes()).finalize()
}

/// Refuses a command that cannot run the instrumented file.
fn check_command(request: &Request<'_>, stage: &Stage<'_>) -> Result<()> {
    // `{}` may be a folder.
    let mapped = MappedFile::open(&stage.set.named[0]).ok();
    let first = mapped.as_ref().map(Elf::open).transpose()?;
    let library = first.filter(Elf::is_library);
    let is_only_for_loading = library.as_ref().is_some_and(|it| it.entry().0 == 0);
    let fault = if !request.command.has_marks() && !stage.is_in_place() {
        "the training command has no {} or {dir}, so it would not run the instrumented copy"
    } else if is_only_for_loading && request.command.runs_the_file() {
        "the input is a shared library, which cannot be run"
    } else {
        return Ok(());
    };
    Err(Error::Mismatch(format!(
        "{fault}; {}",
        advice(library.is_some())
    )))
}

fn advice(is_library: bool) -> &'static str {
    match is_library {
        true => {
            "run a program that loads it, as in `-- env LD_LIBRARY_PATH={dir} HOST`. If HOST finds \
             it by an RPATH or by its path, use --in-place"
        }
        false => {
            "write {} in place of the program, as in `-- {} ARG...`. If something else starts \
             it, as ctest does, use --in-place"
        }
    }
}
