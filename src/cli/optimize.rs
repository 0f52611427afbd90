//! `restitch optimize`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::bench::LimitArgs;
use super::console::MarkdownArgs;
use super::files::refuse_to_overwrite_any;
use super::instrument::print_uncounted;
use super::profile::LayoutArgs;
use super::rewrite::OptionArgs;
use super::sets::{SetArgs, print_warnings};
use super::{Console, values};
use crate::backend::output::SectionStyle;
use crate::base::error::Result;
use crate::job::optimize::{Limits, Request, Template, Timing, optimize};
use crate::job::rewrite::RewriteOptions;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  restitch optimize app -o app.fast -- {} workload
  restitch optimize app -o app.fast --measure -- sh -c '{} first && {} second'
  restitch optimize app liba.so libb.so --out-dir fast -- {} workload
  restitch optimize libx.so -o libx.fast.so -- env LD_LIBRARY_PATH={dir} ./host workload
  restitch optimize build --in-place -- ctest --test-dir build")]
#[command(group = clap::ArgGroup::new("timing").args(["measure", "tune"]).multiple(true))]
#[command(mut_arg("budget", |it| it.requires("timing")), mut_arg("precision", |it| it.requires("timing")))]
pub(super) struct Args {
    #[command(flatten)]
    set: SetArgs,
    /// Keep the sections profile for `restitch rewrite`; for several files, in this folder
    #[arg(long, value_name = "FILE")]
    save_profile: Option<PathBuf>,
    /// Count exactly when threads run the same code at once; slower
    #[arg(long)]
    atomic: bool,
    /// Run the command again and again, to check the result and to time it against the input
    #[arg(long)]
    measure: bool,
    /// Also spend so long on racing other layouts; keep the fastest, or the input if none beats it
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, conflicts_with = "budget")]
    tune: Option<Duration>,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    format: MarkdownArgs,
    /// The training command, in which {} is an instrumented copy of the first IN and {dir} its folder
    #[arg(value_name = "CMD", last = true, required = true)]
    command: Vec<OsString>,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    console.choose_format(&args.format)?;
    let set = args.set.gather(console)?;
    let given = args.options.completed(&set);
    let (results, read) = (given.results(&set), given.inputs().cloned());
    refuse_to_overwrite_any(results.clone(), read.clone())?;
    if let Some(option) = &args.save_profile {
        let profiles = set.members.iter().map(|it| set.profile_of(it, option));
        let inputs = set.members.iter().map(|it| it.path.clone());
        refuse_to_overwrite_any(profiles, read.chain(inputs).chain(results))?;
    }
    let limits = args.limits.limits();
    let request = Request {
        save_profile: args.save_profile.as_deref(),
        command: Template(&args.command),
        atomic: args.atomic,
        layout: args.layout.options(),
        options: for_shipping(given.read(&set)?),
        timing: match args.tune {
            Some(budget) => Some(Timing::Tune(Limits { budget, ..limits })),
            None => args.measure.then_some(Timing::Measure(limits)),
        },
    };
    let summary = optimize(&set, &request, console.runner(), &mut console.timings)?;
    for (name, file) in summary.files.each() {
        console.warn_about(&name, &file.layout.warnings);
        print_uncounted(&name, &file.uncounted, console);
    }
    print_warnings(&summary.files, console);
    match console.is_silent() {
        true => Ok(()),
        false => console.verdict(&summary, None),
    }
}

/// A section for each cluster would keep the functions' names through `strip`.
fn for_shipping(mut options: RewriteOptions) -> RewriteOptions {
    if options.sections == SectionStyle::Auto {
        options.sections = SectionStyle::Merged;
    }
    options.stays_stripped = true;
    options
}
