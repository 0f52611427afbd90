//! Who may do what with a file that we write.
//!
//! A file that replaces another keeps that one's owner, group, ACL and extended attributes. No file
//! can be read by more users than its source, or lends rights that its source does not.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr, getxattr, listxattr};
use rustix::io::Errno;

use crate::base::error::{Error, Result};

const ACL: &str = "system.posix_acl_access";
/// These vouch for a file's contents, so they would be wrong on other contents.
const SIGNATURES: [&str; 2] = ["security.ima", "security.evm"];
/// Linux's limit on an attribute, and on the list of their names.
const ATTRIBUTE_LIMIT: usize = 1 << 16;

const SET_USER: u32 = 0o4000;
const SET_GROUP: u32 = 0o2000;
const READ: u32 = 0o444;
const WRITE: u32 = 0o222;

/// The most that a new file may allow, given the files that it is made from.
#[derive(Clone)]
pub(crate) struct Access {
    role: Role,
    source: Rights,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Program,
    StandIn,
    Data,
}

#[derive(Clone, PartialEq)]
struct Rights {
    owner: u32,
    group: u32,
    mode: u32,
    acl: Option<Vec<u8>>,
}

impl Access {
    /// For a program that is to be used instead of `source`.
    pub(crate) fn for_program(source: &Path) -> Result<Self> {
        Ok(Self {
            role: Role::Program,
            source: Rights::of(source)?,
        })
    }

    /// For a copy that is only counted or timed. Whoever can run `source` can run it, but never
    /// with another's rights.
    pub(crate) fn for_stand_in(source: &Path) -> Result<Self> {
        Ok(Self {
            role: Role::StandIn,
            source: Rights::of(source)?,
        })
    }

    /// Whether every user may read the source.
    pub(crate) fn is_public(&self) -> bool {
        self.source.is_public()
    }

    /// For a file that tells what is in these others.
    pub(crate) fn for_data(first: &Path, others: &[&Path]) -> Result<Self> {
        let mut source = Rights::of(first)?;
        for other in others {
            let other = Rights::of(other)?;
            if source.is_public() {
                source = other;
            } else if !other.is_public() && other != source {
                source.mode &= 0o700;
            }
        }
        Ok(Self {
            role: Role::Data,
            source,
        })
    }

    /// The mode to create the file with. A private file stays private while it is written.
    pub(super) fn first_mode(&self, replaced: &Path) -> u32 {
        match self.role == Role::Data && self.source.is_public() && !replaced.exists() {
            true => 0o666,
            false => 0o600,
        }
    }

    /// For a complete file, since writing takes away set-ID bits and capabilities.
    pub(super) fn grant(&self, file: &File, replaced: &Path) -> io::Result<()> {
        let (source, old) = (&self.source, replaced.metadata().ok());
        match &old {
            Some(old) => inherit(file, replaced, old)?,
            None if source.is_public() => {}
            None => self.admit_readers_of_source(file)?,
        }
        let own = Rights::new(&file.metadata()?, attribute_of(file, ACL)?);
        let mut mode = match self.role {
            Role::Program => source.mode,
            Role::StandIn => source.mode & 0o777,
            Role::Data if old.is_none() && source.is_public() => return Ok(()),
            Role::Data => 0o600 | source.mode & READ,
        };
        if let Some(old) = old.map(|it| it.mode()) {
            // Whoever could read the old file may run the new one, as that may have been no program.
            mode = mode & (0o7000 | old | (old & READ) >> 2) & !WRITE | old & WRITE;
        }
        if (own.group, &own.acl) != (source.group, &source.acl) {
            mode &= 0o7700 | WRITE | (source.open_to_all() * 0o011);
        }
        if own.owner != source.owner {
            mode &= !SET_USER;
        }
        if own.group != source.group {
            mode &= !SET_GROUP;
        }
        file.set_permissions(Permissions::from_mode(mode))
    }

    /// Where we may not give the file away, its mode becomes narrower instead.
    fn admit_readers_of_source(&self, file: &File) -> io::Result<()> {
        if self.role == Role::StandIn {
            let _ = fchown(file, Some(self.source.owner), None);
        }
        let acl = self.source.acl.as_deref();
        match fchown(file, None, Some(self.source.group)) {
            Ok(()) if set_attribute(file, ACL.as_ref(), acl).is_ok() => Ok(()),
            _ => set_attribute(file, ACL.as_ref(), None),
        }
    }
}

impl Rights {
    fn new(metadata: &Metadata, acl: Option<Vec<u8>>) -> Self {
        Self {
            owner: metadata.uid(),
            group: metadata.gid(),
            mode: metadata.mode() & 0o7777,
            acl,
        }
    }

    fn of(path: &Path) -> Result<Self> {
        let read = || Ok(Self::new(&path.metadata()?, attribute_at(path, ACL)?));
        read().map_err(Error::io("read", path))
    }

    /// The three permission bits that no user lacks.
    fn open_to_all(&self) -> u32 {
        // An ACL is a version of four bytes, and then entries of a tag, permissions and an id.
        let entries = self.acl.iter().flat_map(|it| it.get(4..));
        let granted = (entries.flat_map(|it| it.chunks_exact(8))).map(|it| u32::from(it[2]));
        granted.fold(self.mode >> 3 & self.mode & 0o7, |all, it| all & it)
    }

    fn is_public(&self) -> bool {
        self.open_to_all() & READ != 0
    }
}

fn inherit(file: &File, path: &Path, old: &Metadata) -> io::Result<()> {
    let lost = |what: String| {
        move |cause: io::Error| {
            let message = format!(
                "the new file cannot keep the old one's {what}: {cause}; write to another name, or \
                 run with the rights to set that"
            );
            io::Error::new(cause.kind(), message)
        }
    };
    let own = file.metadata()?;
    if (own.uid(), own.gid()) != (old.uid(), old.gid()) {
        let owner = format!("owner and group ({}:{})", old.uid(), old.gid());
        fchown(file, Some(old.uid()), Some(old.gid())).map_err(lost(owner))?;
    }
    let names = read_attribute(|list| listxattr(path, spare_capacity(list)))?.unwrap_or_default();
    let names = names.split(|&byte| byte == 0).map(OsStr::from_bytes);
    let is_plain = |name: &&OsStr| *name != ACL && SIGNATURES.iter().all(|it| it != name);
    // The ACL is last, as it may take away the right to set the others.
    for name in (names.filter(|it| !it.is_empty()).filter(is_plain)).chain([ACL.as_ref()]) {
        attribute_at(path, name)
            .and_then(|value| set_attribute(file, name, value.as_deref()))
            .map_err(lost(format!("attribute {}", name.display())))?;
    }
    Ok(())
}

/// `None` removes it.
fn set_attribute(file: &File, name: &OsStr, value: Option<&[u8]>) -> io::Result<()> {
    // A label that the system gave the file may be one that we cannot set.
    if attribute_of(file, name)?.as_deref() == value {
        return Ok(());
    }
    Ok(match value {
        Some(value) => fsetxattr(file, name, value, XattrFlags::empty()),
        None => fremovexattr(file, name),
    }?)
}

fn attribute_at(path: &Path, name: impl AsRef<OsStr>) -> io::Result<Option<Vec<u8>>> {
    read_attribute(|value| getxattr(path, name.as_ref(), spare_capacity(value)))
}

fn attribute_of(file: &File, name: impl AsRef<OsStr>) -> io::Result<Option<Vec<u8>>> {
    read_attribute(|value| fgetxattr(file, name.as_ref(), spare_capacity(value)))
}

fn read_attribute(
    read: impl FnOnce(&mut Vec<u8>) -> rustix::io::Result<usize>,
) -> io::Result<Option<Vec<u8>>> {
    let mut value = Vec::with_capacity(ATTRIBUTE_LIMIT);
    match read(&mut value) {
        Ok(_) => Ok(Some(value.as_slice().into())),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(cause) => Err(cause.into()),
    }
}
