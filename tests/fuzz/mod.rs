//! libFuzzer's entry points. `scripts/fuzz.sh` builds this into the library with `--cfg fuzzing`.

mod profiles;
mod targets;

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{LazyLock, Mutex};
use std::{env, fs, panic, slice};

use crate::elf::{Elf, LE};

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    // Coverage must depend on the input alone.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1);
    pool.use_current_thread().build_global().unwrap();
    let target = targets::prepare(&env::var("FUZZ_TARGET").unwrap());
    panic::set_hook(Box::new(|info| {
        let place = info.location().unwrap().to_string().replace('/', "-");
        *LAST_PANIC.lock().unwrap() = (place, info.to_string());
    }));
    target
});

/// Its place and its message.
static LAST_PANIC: Mutex<(String, String)> = Mutex::new((String::new(), String::new()));

/// A panic does not end the run: the first input for each place is kept, with the message.
fn test(input: &[u8]) {
    let target = *TARGET;
    if panic::catch_unwind(|| target(input)).is_err() {
        let (place, message) = &*LAST_PANIC.lock().unwrap();
        let path = format!("findings/panic-{place}");
        if !fs::exists(&path).unwrap() {
            fs::write(&path, input).unwrap();
            fs::write(path + ".txt", format!("{message}\n")).unwrap();
        }
    }
}

/// A section or a table of headers, if `bytes` is an ELF file.
fn choose_region(bytes: &[u8], choice: usize) -> Option<Range<usize>> {
    let file = Elf::parse(bytes).ok()?;
    let headers = [
        (0, 64 + 56 * file.segments.len()),
        (
            file.header.e_shoff.get(LE) as usize,
            64 * file.sections.len(),
        ),
    ];
    let stored = file.sections.iter().filter(|it| !it.bytes.is_empty());
    let contents = stored.map(|it| (it.offset.0 as usize, it.bytes.len()));
    let regions: Vec<_> = contents.chain(headers.repeat(2)).collect();
    let (start, size) = regions[choice % regions.len()];
    Some(start..bytes.len().min(start + size))
}

// SAFETY: libFuzzer passes buffers of the stated sizes, and calls from one thread.
#[allow(unsafe_code)]
mod hooks {
    use super::*;

    unsafe extern "C" {
        fn LLVMFuzzerMutate(data: *mut u8, size: usize, capacity: usize) -> usize;
    }

    #[unsafe(no_mangle)]
    extern "C" fn LLVMFuzzerInitialize() -> c_int {
        LazyLock::force(&TARGET);
        0
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> c_int {
        test(unsafe { slice::from_raw_parts(data, size) });
        0
    }

    /// An ELF file is changed inside one region, since inserting a byte would spoil every offset.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn LLVMFuzzerCustomMutator(
        data: *mut u8,
        size: usize,
        capacity: usize,
        seed: u32,
    ) -> usize {
        unsafe {
            match choose_region(slice::from_raw_parts(data, size), seed as usize) {
                Some(region) => {
                    LLVMFuzzerMutate(data.add(region.start), region.len(), region.len());
                    size
                }
                None => LLVMFuzzerMutate(data, size, capacity),
            }
        }
    }
}
