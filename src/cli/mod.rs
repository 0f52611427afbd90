//! The command line. It is the only place that prints.

mod bench;
mod console;
mod diff;
mod dump;
mod files;
mod instrument;
mod interrupt;
mod manual;
mod optimize;
mod profile;
mod rewrite;
mod sets;
mod values;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::base::error::{Error, Result};
use console::Console;

#[derive(Parser)]
#[command(name = "restitch", version, about)]
#[command(
    after_help = "Example:\n  restitch optimize app -o app.fast -- {} typical.input\n\n\
    Exit status: 0 done, 1 a check failed, 2 bad usage or input"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    shared: SharedArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options for every command")]
struct SharedArgs {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Use N threads [default: one for each processor]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print the time that each phase took
    #[arg(long, global = true)]
    time: bool,
    /// Print no summary, progress or warnings
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    quiet: bool,
    /// Print more, such as every skipped function
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train binaries on a command, and rewrite them for that workload
    Optimize(optimize::Args),
    /// Make a copy of a binary that counts its branches as it runs
    Instrument(instrument::Args),
    /// Make a sections profile from counts or samples
    Profile(profile::Args),
    /// Apply a sections profile to a binary
    Rewrite(rewrite::Args),
    /// Check that a rewritten binary does what its input does, without running either
    Verify(verify::Args),
    /// Time a command on two files or folders
    Bench(bench::Args),
    /// Show a binary's functions, parts, blocks and edges
    Dump(dump::Args),
    /// Compare the layouts of two builds of a program
    Diff(diff::Args),
    /// Print a completion script for a shell
    Completions(manual::CompletionArgs),
    /// Print the manual page
    #[command(after_help = "Example:\n  restitch man > restitch.1 && man -l restitch.1")]
    Man,
}

/// Acts as the `restitch` command, on the arguments of this process.
///
/// Call it at most once, from `main`: it sets signal handlers and the global thread pool.
pub fn run_command_line() -> ExitCode {
    let cli = Cli::parse();
    interrupt::watch();
    let mut console = Console::new(&cli.shared);
    let result = set_threads(cli.shared.threads).and_then(|()| match cli.command {
        Command::Rewrite(args) => rewrite::run(&args, &mut console),
        Command::Optimize(args) => optimize::run(&args, &mut console),
        Command::Instrument(args) => instrument::run(&args, &mut console),
        Command::Profile(args) => profile::run(&args, &mut console),
        Command::Verify(args) => verify::run(&args, &mut console),
        Command::Bench(args) => bench::run(&args, &mut console),
        Command::Diff(args) => diff::run(&args, &mut console),
        Command::Dump(args) => dump::run(&args, &mut console),
        Command::Completions(args) => manual::completions(&args, &console),
        Command::Man => manual::man(&console),
    });
    console.finish(result.as_ref().err());
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is_failed_check() => ExitCode::from(1),
        Err(_) => ExitCode::from(2),
    }
}

fn set_threads(threads: Option<u16>) -> Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.map_or(0, usize::from));
    // Handing each parallel step to another thread would cost two wake-ups.
    pool.use_current_thread()
        .build_global()
        .map_err(|cause| Error::Unsupported(format!("cannot start threads: {cause}")))
}
