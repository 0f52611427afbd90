//! What a sample is a sample of. Page faults and cycles have no common unit, so only one kind counts.

use std::fmt;

const TYPE_HARDWARE: u32 = 0;
const TYPE_SOFTWARE: u32 = 1;
/// Types from here on are the kernel's numbers for its units, among them a hybrid processor's cores.
const FIRST_DYNAMIC_TYPE: u32 = 6;
const TYPE_RAW: u32 = 4;
/// Intel's and AMD's codes for cycles.
const RAW_CYCLES: [u64; 2] = [0x3c, 0x76];

/// The best guide to where time goes comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Cycles,
    Clock,
    Instructions,
    Branches,
    Other { unit: u32, config: u64 },
}

impl Kind {
    /// From the `type` and `config` of a `perf_event_attr`.
    pub(super) fn of(unit: u32, config: u64) -> Self {
        // On a hybrid processor, the upper half of a hardware event's says which cores count it.
        let config = match unit {
            TYPE_HARDWARE => config & 0xffff_ffff,
            _ => config,
        };
        match (unit, config) {
            (TYPE_HARDWARE, 0 | 9) => Self::Cycles,
            (TYPE_RAW | FIRST_DYNAMIC_TYPE.., _) if RAW_CYCLES.contains(&config) => Self::Cycles,
            (TYPE_SOFTWARE, 0 | 1) => Self::Clock,
            (TYPE_HARDWARE, 1) => Self::Instructions,
            (TYPE_HARDWARE, 4) => Self::Branches,
            _ => Self::Other { unit, config },
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cycles => f.write_str("cycles"),
            Self::Clock => f.write_str("the clock"),
            Self::Instructions => f.write_str("instructions"),
            Self::Branches => f.write_str("branches"),
            Self::Other { unit, config } => {
                write!(f, "the event of type {unit} and config {config:#x}")
            }
        }
    }
}
