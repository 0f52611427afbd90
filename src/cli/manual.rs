//! `restitch completions` and `restitch man`, for packagers.

use std::io::Write;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Console};
use crate::error::Result;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  restitch completions bash > ~/.local/share/bash-completion/completions/restitch"
)]
pub(super) struct CompletionArgs {
    shell: Shell,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  restitch man > ~/.local/share/man/man1/restitch.1")]
pub(super) struct ManArgs {
    /// Print the page for this command
    command: Option<String>,
}

pub(super) fn completions(args: &CompletionArgs, console: &Console) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "restitch", &mut script);
    console.print(|out| out.write_all(&script))
}

pub(super) fn man(args: &ManArgs, console: &Console) -> Result<()> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let page = match &args.command {
        Some(name) => root.find_subcommand(name).cloned().ok_or_else(|| {
            crate::Error::Mismatch(format!(
                "there is no command {name}; `restitch --help` lists them"
            ))
        })?,
        None => root,
    };
    console.print(|out: &mut dyn Write| clap_mangen::Man::new(page).render(out))
}
