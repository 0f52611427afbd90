//! libFuzzer's entry points. `scripts/fuzz.sh` builds this into the library with `--cfg fuzzing`.

mod profiles;
mod targets;

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{LazyLock, Mutex};
use std::{env, fs, panic, slice};

use object::read::elf::{FileHeader as _, SectionHeader as _};

use crate::format::elf::{FileHeader, LE};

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
    let header = FileHeader::parse(bytes).ok()?;
    let sections = header.section_headers(LE, bytes).ok()?;
    let headers = [
        (0, 64 + 56 * u64::from(header.e_phnum(LE))),
        (header.e_shoff(LE), 64 * sections.len() as u64),
    ];
    let contents = sections.iter().filter_map(|it| it.file_range(LE));
    let regions: Vec<_> = contents.chain(headers.repeat(3)).collect();
    let (start, size) = regions[choice % regions.len()];
    let region = start as usize..start.checked_add(size)? as usize;
    bytes.get(region.clone())?.first().map(|_| region)
}

/// Gives one aligned field a value at the edge of a range, which random bytes seldom are.
fn set_extreme(bytes: &mut [u8], mut choice: usize) {
    let mut below = |count: usize| {
        let chosen = choice % count;
        choice /= count;
        chosen
    };
    let width = [2, 4, 8, 8][below(4)];
    let power = 1u64.unbounded_shl([0, 15, 30, 31, 32, 47, 63, 64][below(8)]);
    let value = power.wrapping_sub([0, 1, 8][below(3)]);
    let field = below(bytes.len() / width + 1);
    if let Some(field) = bytes.chunks_exact_mut(width).nth(field) {
        field.copy_from_slice(&value.to_le_bytes()[..width]);
    }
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
        let bytes = unsafe { slice::from_raw_parts_mut(data, size) };
        let (seed, is_extreme) = (seed as usize / 3, seed.is_multiple_of(3));
        match choose_region(bytes, seed) {
            Some(region) if is_extreme => set_extreme(&mut bytes[region], seed >> 6),
            Some(region) => unsafe {
                LLVMFuzzerMutate(data.add(region.start), region.len(), region.len());
            },
            // A profile is text.
            None if is_extreme && !bytes.is_ascii() => set_extreme(bytes, seed),
            None => return unsafe { LLVMFuzzerMutate(data, size, capacity) },
        }
        size
    }
}
