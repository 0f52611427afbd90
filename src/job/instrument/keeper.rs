//! Opening counts files for processes that cannot, as after a change of user or root folder.
//!
//! They ask on an abstract socket, which needs no path. No file has to be writable for other users,
//! since only processes of the training get a descriptor.

use std::fs::{self, File};
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};
use rustix::process::geteuid;

use crate::base::error::{Error, Result};

/// For a request that is sent right after connecting.
const PATIENCE: Duration = Duration::from_secs(5);

/// Answers until it is dropped.
pub(crate) struct Keeper {
    listener: Arc<UnixListener>,
    address: Vec<u8>,
    files: Arc<Mutex<Vec<PathBuf>>>,
    thread: Option<JoinHandle<()>>,
}

/// How an instrumented file asks for its counts file.
#[derive(Default)]
pub(super) struct Ticket {
    /// A `sockaddr_un`, or nothing if there is no keeper.
    pub(super) address: Vec<u8>,
    pub(super) number: u64,
    /// The seccomp filters that we run under ourselves, which the training may trust.
    pub(super) filters: u64,
}

impl Keeper {
    pub(crate) fn start() -> Result<Self> {
        Self::listen()
            .map_err(|cause| Error::Unsupported(format!("cannot listen on a Unix socket: {cause}")))
    }

    fn listen() -> io::Result<Self> {
        let family = net::AddressFamily::UNIX;
        let flags = net::SocketFlags::CLOEXEC;
        let socket = net::socket_with(family, net::SocketType::STREAM, flags, None)?;
        // The kernel picks a free name.
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        net::listen(&socket, i32::MAX)?;
        let bound = SocketAddrUnix::try_from(net::getsockname(&socket)?)?;
        let name = bound.abstract_name().unwrap_or_default();
        let address = [&family.as_raw().to_le_bytes()[..], b"\0", name].concat();

        let listener = Arc::new(UnixListener::from(socket));
        let files = Arc::<Mutex<Vec<PathBuf>>>::default();
        let (own_listener, own_files) = (listener.clone(), files.clone());
        let thread = thread::Builder::new().spawn(move || {
            for stream in own_listener.incoming().map_while(io::Result::ok) {
                // A process that gets nothing says so itself.
                let _ = answer(&stream, &own_files);
            }
            // Nobody must wait for an answer that will not come.
            let _ = net::shutdown(&*own_listener, net::Shutdown::Both);
        })?;
        Ok(Self {
            listener,
            address,
            files,
            thread: Some(thread),
        })
    }

    pub(super) fn keep(&self, counts: &Path) -> Ticket {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.push(counts.to_owned());
        Ticket {
            address: self.address.clone(),
            number: files.len() as u64 - 1,
            filters: own_filters(),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if net::shutdown(&*self.listener, net::Shutdown::Both).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

fn answer(mut stream: &UnixStream, files: &Mutex<Vec<PathBuf>>) -> io::Result<()> {
    let files = files.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let peer = net::sockopt::socket_peercred(stream)?;
    if peer.uid != geteuid() && !is_in_training(peer.pid.as_raw_pid() as u32, &files) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut number = [0; 8];
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.read_exact(&mut number)?;
    let path = files.get(u64::from_le_bytes(number) as usize);
    // Each process needs an opening of its own, which holds the lock on its lane.
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    let file = options.open(path.ok_or(io::ErrorKind::NotFound)?)?;

    let descriptors = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let byte = [IoSlice::new(b"\0")];
    net::sendmsg(stream, &byte, &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Whether a process descends from us or, as a daemon's workers do, from one that is being counted.
fn is_in_training(process: u32, files: &[PathBuf]) -> bool {
    let line = Vec::from_iter(std::iter::successors(Some(process), |&it| parent_of(it)));
    let files = files.iter().filter_map(|file| file.canonicalize().ok());
    let files: Vec<String> = files.map(|it| format!(" {}\n", it.display())).collect();
    let is_counted = |process: &u32| {
        let maps = fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let mut shared = (maps.split_inclusive('\n')).filter(|it| is_shared_for_writing(it));
        shared.any(|mapping| files.iter().any(|file| mapping.ends_with(file)))
    };
    line.contains(&std::process::id()) || line.iter().any(is_counted)
}

/// Whoever can read a file can map it in any other way.
fn is_shared_for_writing(mapping: &str) -> bool {
    mapping.split(' ').nth(1) == Some("rw-s")
}

fn parent_of(process: u32) -> Option<u32> {
    let parent = status_field(process, "PPid:")?.parse().ok();
    parent.filter(|&parent| parent != 0)
}

/// As the runtime's `read_filters` gives them: the digits of the mode and of their number, or 0.
fn own_filters() -> u64 {
    let field = |name| status_field(std::process::id(), name).unwrap_or_default();
    let mode = field("Seccomp:");
    if mode == "0" {
        return 0;
    }
    let digits = (mode + &field("Seccomp_filters:")).into_bytes().into_iter();
    digits.rfold(0, |word, digit| word << 8 | u64::from(digit))
}

fn status_field(process: u32, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_descendants_are_in_the_training() {
        let mut child = std::process::Command::new("sleep")
            .arg("9")
            .spawn()
            .unwrap();
        let verdicts = [child.id(), std::os::unix::process::parent_id()];
        let verdicts = verdicts.map(|process| is_in_training(process, &[]));
        child.kill().and(child.wait()).unwrap();
        assert_eq!(verdicts, [true, false]);
    }
}
