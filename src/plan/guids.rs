//! Telling local functions apart by `u` lines.

use object::elf;
use rustc_hash::FxHashMap;

use crate::base::ids::Addr;
use crate::format::profile::{FunctionProfile, Profile, guid};
use crate::recover::Program;

/// The source file that the symbol table gives for each local function, by its address and name.
pub(super) struct Locals<'data>(FxHashMap<(Addr, &'data [u8]), &'data [u8]>);

impl<'data> Locals<'data> {
    /// In a profile without GUIDs, no function is set apart as local.
    pub(super) fn for_profile(program: &Program<'data>, profile: &Profile) -> Self {
        let (mut locals, mut file) = (FxHashMap::default(), &b""[..]);
        let has_guids = profile.functions.iter().any(|entry| entry.guid.is_some());
        for symbol in program.image.symbols.iter().filter(|_| has_guids) {
            // Linkers make hidden functions local too: lld keeps them hidden, and GNU ld lists them
            // under a file with no name.
            let was_local = symbol.binding == elf::STB_LOCAL
                && symbol.other.visibility() == elf::STV_DEFAULT
                && !file.is_empty();
            if symbol.kind == elf::STT_FILE {
                file = symbol.name;
            } else if was_local && symbol.is_function() {
                locals.insert((symbol.address, symbol.name), file);
            }
        }
        Self(locals)
    }

    /// An entry with a GUID is for the local function that has it, and any other for a global one.
    /// `unit` has the file's folder too, which the symbol table leaves out.
    pub(super) fn admit(
        &self,
        entry: &FunctionProfile,
        (address, name): (Addr, &str),
        unit: Option<&str>,
    ) -> bool {
        match (entry.guid, self.0.get(&(address, name.as_bytes()))) {
            (None, file) => file.is_none(),
            (Some(_), None) => false,
            (Some(wanted), Some(file)) => {
                let file = unit.map_or_else(|| String::from_utf8_lossy(file), Into::into);
                guid::is_of(wanted, &file, name)
            }
        }
    }
}
