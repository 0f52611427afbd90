//! `restitch completions` and `restitch man`, for packagers.

use std::io;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use super::{Cli, Console};
use crate::base::error::Result;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  restitch completions bash > ~/.local/share/bash-completion/completions/restitch"
)]
pub(super) struct CompletionArgs {
    /// The shell that will read it
    shell: Shell,
}

pub(super) fn completions(args: &CompletionArgs, console: &Console) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "restitch", &mut script);
    console.print(|out| out.write_all(&script))
}

/// One page for all commands, so that one file is all there is to install.
pub(super) fn man(console: &Console) -> Result<()> {
    let root = Cli::command();
    console.print(|out| {
        let page = Man::new(root.clone());
        page.render_title(out)?;
        page.render_name_section(out)?;
        out.write_all(describe(&root)?.as_bytes())?;
        for command in root.get_subcommands() {
            let name = format!("restitch {}", command.get_name());
            let about = command.get_about().unwrap_or_default().to_string();
            let mut heading = Roff::new();
            heading
                .control("SH", [&*name.to_uppercase()])
                .text([roman(about)]);
            heading.to_writer(out)?;
            let sections = describe(&command.clone().bin_name(name))?;
            out.write_all(sections.replace("\n.SH ", "\n.SS ").as_bytes())?;
        }
        Ok(())
    })
}

fn describe(command: &Command) -> io::Result<String> {
    let usage = command.clone().render_usage().to_string();
    let mut synopsis = Roff::new();
    synopsis
        .control("SH", ["SYNOPSIS"])
        .text([roman(usage.trim_start_matches("Usage: "))]);
    let mut options = Vec::new();
    Man::new(command.clone()).render_options_section(&mut options)?;
    let mut examples = Roff::new();
    // Unfilled, so that they keep their lines.
    examples.control("PP", []).control("nf", []);
    examples.text([roman(
        command.get_after_help().unwrap_or_default().to_string(),
    )]);
    examples.control("fi", []);
    Ok(synopsis.render() + &String::from_utf8_lossy(&options) + &examples.render())
}
