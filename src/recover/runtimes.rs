//! Runtimes that keep tables of code addresses, which a move would leave stale.

use crate::base::error::{Error, Result};
use crate::format::elf::Elf;
use crate::format::elf::symbols::Symbol;

/// Refuses a program whose runtime looks up every return address in tables of its own.
pub(super) fn refuse_foreign_runtime(file: &Elf<'_>, symbols: [&[Symbol<'_>]; 2]) -> Result<()> {
    let runtimes: [(&str, &[&str], &[&str]); 4] = [
        (
            "Go",
            &[
                ".gopclntab",
                ".data.rel.ro.gopclntab",
                ".note.go.buildid",
                ".go.buildinfo",
            ],
            &[],
        ),
        (
            "OCaml",
            &[],
            &[
                "caml_frametable",
                "caml_start_program",
                "caml_plugin_header",
            ],
        ),
        (
            "Haskell (GHC)",
            &[".debug-ghc-link-info"],
            &["stg_ap_0_fast", "stg_upd_frame_info"],
        ),
        ("kernel", &["__ksymtab", ".altinstructions"], &[]),
    ];
    for (runtime, sections, names) in runtimes {
        let is_named =
            |symbol: &Symbol<'_>| names.iter().any(|name| name.as_bytes() == symbol.name);
        if sections.iter().any(|name| file.section(name).is_some())
            || symbols.iter().any(|table| table.iter().any(is_named))
        {
            return Err(Error::Unsupported(format!(
                "the file holds {runtime} code, which finds its functions through address tables \
                 of its own; restitch cannot move it"
            )));
        }
    }
    Ok(())
}
