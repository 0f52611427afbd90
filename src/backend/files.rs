//! The last stage: the output and the files that belong to it, under temporary names.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::debug::{self, DebugInfo};
use super::emit::CodeMaps;
use super::output::{self, Access, Contents, NonLoaded, Output, SectionStyle, Staged, Staging};
use super::request::Request;
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;

/// Complete, but neither checked nor in place. Dropping it removes the files.
pub(crate) struct Files {
    pub(crate) file: Staged,
    /// Those that only debuggers read.
    pub(crate) side_files: Vec<Staged>,
    pub(crate) size: u64,
    pub(crate) warnings: Vec<String>,
    pub(crate) notes: Vec<String>,
}

impl Files {
    pub(super) fn copy(request: &Request<'_, '_>) -> Result<Self> {
        let bytes = request.program.image.file.data;
        let staging = Staging::begin(request.output, request.access)?;
        staging.write(|out| out.write_all(bytes))?;
        Ok(Self {
            file: staging.finish()?,
            side_files: Vec::new(),
            size: bytes.len() as u64,
            warnings: Vec::new(),
            notes: Vec::new(),
        })
    }

    /// `described` are the maps of the functions that have debug information.
    pub(super) fn write<'a>(
        request: &Request<'_, '_>,
        contents: &Contents<'a, 'a>,
        described: CodeMaps<'_, '_>,
        trace_points: Option<NonLoaded>,
        timings: &mut Timings,
    ) -> Result<Self> {
        let (&Request { input, output, .. }, file) = (request, contents.program.image.file);
        let is_updating = request.debug_info == DebugInfo::Update;
        let update_debug = move || match is_updating {
            true => {
                let paths = debug::Paths { input, output };
                debug::Changes::update(paths, contents.program, &described, contents.redirects)
            }
            false => Ok(debug::Changes::default()),
        };
        let staging = Staging::begin(output, request.access)?;
        // Only one thread can write to a file, so the others make its remaining sections meanwhile.
        let write_loaded = |timings: &mut Timings| -> Result<_> {
            let loaded = timings.phase("assemble", || output::assemble_loaded(contents))?;
            let write = || staging.write(|out| loaded.output.write_to(out));
            let generate = |it: &mut Timings| it.phase("symbols", || loaded.generate(contents));
            let (written, generated) = timings.beside("write", write, generate);
            written.map(|()| (loaded, generated))
        };
        let (debug, loaded) = timings.beside("debug information", update_debug, write_loaded);
        let (debug, (loaded, generated)) = (debug?, loaded?);

        let (written, debug_path) = (loaded.output.end(), output.with_added_extension("debug"));
        let companion = file.companion.as_deref().filter(|_| is_updating);
        let link = || output::debug_link(debug_path.file_name().unwrap_or_default());
        let (mut non_loaded, detached) = match companion {
            Some(_) => (vec![link()], debug.sections),
            None => (debug.sections, Vec::new()),
        };
        non_loaded.extend(trace_points);
        let mut assembled = loaded.finish(contents, generated, &non_loaded);
        let mut side_files = Vec::new();
        if let Some(companion) = companion {
            let debug_file = assembled.detach_debug_file(companion, &detached)?;
            side_files.push((debug_path.as_path(), debug_file));
        }
        for split in &debug.split_files {
            side_files.push((&split.path, output::relocatable(file, &split.sections)));
        }
        timings.phase("write the rest", || {
            staging.write(|out| assembled.write_rest(written, out))
        })?;

        let notes = (assembled.notes.iter().cloned().chain(debug.notes))
            .chain(describe_side_files(&side_files))
            .chain(describe_sections(contents));
        Ok(Self {
            file: staging.finish()?,
            side_files: stage_side_files(request, &side_files, &debug.split_sources)?,
            size: assembled.end().0,
            warnings: [debug.warnings, assembled.warnings.clone()].concat(),
            notes: notes.collect(),
        })
    }
}

fn stage_side_files(
    request: &Request<'_, '_>,
    files: &[(&Path, Output<'_>)],
    split_sources: &[PathBuf],
) -> Result<Vec<Staged>> {
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let (input, split_sources) = (request.input, split_sources.iter().map(PathBuf::as_path));
    let sources = Vec::from_iter(request.debug_file.into_iter().chain(split_sources));
    let access = Access::for_data(input, &sources)?;
    // An input that stays needs its debug information as it is.
    let mut needed = BTreeSet::from([output::destination(input)?]);
    if !needed.contains(&output::destination(request.output)?) {
        needed.extend(sources.iter().filter_map(|it| it.canonicalize().ok()));
    }
    let stage = |(path, file): &(&Path, Output<'_>)| {
        if needed.contains(&output::destination(path)?) {
            return Err(Error::Mismatch(format!(
                "the output's debug information would overwrite {}, which belongs to the input; \
                 give the output another name",
                path.display()
            )));
        }
        Staged::write_with_folder(path, &access, |out| file.write_to(out))
    };
    files.iter().map(stage).collect()
}

/// Names each file, or the folder of the `.dwo` files.
fn describe_side_files(files: &[(&Path, Output<'_>)]) -> Vec<String> {
    let places = files.iter().map(|&(path, _)| match path.parent() {
        Some(folder) if path.extension().is_some_and(|it| it == "dwo") => folder,
        _ => path,
    });
    let mut notes: Vec<_> = places
        .map(|it| format!("wrote debug information to {}", it.display()))
        .collect();
    notes.dedup();
    notes
}

fn describe_sections(contents: &Contents<'_, '_>) -> Vec<String> {
    let (mut notes, parts) = (Vec::new(), contents.placed.order.len());
    if contents.style == SectionStyle::Auto && contents.style.merges(parts) {
        notes.push(format!(
            "{parts} parts are merged into three sections; --sections cluster keeps one for each"
        ));
    }
    notes
}
