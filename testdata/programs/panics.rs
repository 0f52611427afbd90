//! Panics unwind through drops, closures, trait objects and threads.
use std::hint::black_box;
use std::panic;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static TRACE: AtomicU64 = AtomicU64::new(0);

struct Guard(u64);

impl Drop for Guard {
    fn drop(&mut self) {
        let step = self.0 * 2 + u64::from(std::thread::panicking());
        TRACE.store(TRACE.load(Relaxed).wrapping_mul(1_000_003).wrapping_add(step), Relaxed);
    }
}

#[inline(never)]
fn risky(key: u64) -> u64 {
    let _guard = Guard(key);
    let values = vec![Guard(10), Guard(11)];
    match black_box(key) % 8 {
        0 => values[black_box(5)].0,
        1 => 100 / black_box(key - key),
        2 => panic!("key {key}"),
        3 => panic::panic_any(key),
        4 => "x".parse().unwrap(),
        5 => risky(key + 5) + 1,
        6 => (0..key).map(|it| Guard(it).0).sum(),
        _ => std::thread::spawn(move || risky(key - 4)).join().map_or(7, |it| it + 1),
    }
}

fn main() {
    panic::set_hook(Box::new(|info| println!("panic: {:?}", info.payload_as_str())));
    // For the campaign, a training run takes only some of the keys.
    let stride = if std::env::var_os("TRAINING").is_some() { 6 } else { 1 };
    for key in (0..16).step_by(stride) {
        let job: Box<dyn Fn() -> u64> = Box::new(move || risky(key));
        let result = panic::catch_unwind(panic::AssertUnwindSafe(black_box(job)));
        println!("{key}: {:?} {:x}", result.ok(), TRACE.load(Relaxed));
    }
}
