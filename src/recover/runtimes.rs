//! Runtimes and tools that keep tables of code addresses, which a move would leave stale.

use super::Skip;
use crate::elf::symbols::Symbol;
use crate::elf::{Elf, trace_points};
use crate::error::{Error, Result};
use crate::ids::Addr;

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

/// V8 copies these functions as one piece, to lie near the code that it compiles. A jump out of that
/// piece would then go astray.
pub(super) fn v8_builtins<'a>(symbols: [&'a [Symbol<'a>]; 2]) -> impl Iterator<Item = Addr> {
    let starting_with = move |prefix: &'static [u8]| {
        (symbols.into_iter().flatten())
            .filter(move |it| it.is_defined() && it.name.starts_with(prefix))
    };
    let blob = starting_with(b"v8_Default_embedded_blob_").next();
    (blob.into_iter()).flat_map(move |_| starting_with(b"Builtins_").map(|it| it.address))
}

/// Code addresses that something reads or patches at run time, each with the reason.
pub(super) fn listed_addresses(
    file: &Elf<'_>,
    word_at: impl Fn(Addr) -> Option<Addr>,
) -> Vec<(Addr, Skip)> {
    const ABSOLUTE: [&str; 5] = [
        "__patchable_function_entries",
        "__mcount_loc",
        "__rseq_cs",
        "__rseq_table",
        ".llvm_stackmaps",
    ];
    // With the distance from one entry to the next.
    const SELF_RELATIVE: [(&str, usize); 3] = [
        ("xray_instr_map", 32),
        ("__jump_table", 4),
        ("__ex_table", 4),
    ];
    let (_, fixed_sites) = trace_points::sites(file);
    let mut listed = Vec::from_iter(fixed_sites.into_iter().map(|site| (site, Skip::PROBED)));
    for section in &file.sections {
        let locations = |stride| (0..section.bytes.len()).step_by(stride);
        if let Some(name) = ABSOLUTE.iter().find(|name| name.as_bytes() == section.name) {
            let words = locations(8).filter_map(|at| word_at(section.span.start + at as u64));
            listed.extend(words.map(|address| (address, Skip::ListedIn(name))));
        }
        let relative = SELF_RELATIVE
            .iter()
            .find(|(name, _)| name.as_bytes() == section.name);
        if let Some(&(name, stride)) = relative {
            listed.extend(locations(stride).filter_map(|at| {
                let offset = i32::from_le_bytes(*section.bytes[at..].first_chunk()?);
                let address = (section.span.start + at as u64).offset(offset.into());
                Some((address, Skip::ListedIn(name)))
            }));
        }
    }
    listed
}
