//! Why a function is left where it is.

/// A reason that moving a function cannot be proven safe. That is a result, not an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, thiserror::Error)]
pub(crate) enum Skip {
    #[error("it holds data or an unknown instruction")]
    Undecodable,
    #[error("it jumps into the middle of an instruction")]
    JumpIntoInstruction,
    #[error("it has several entries")]
    SeveralEntries,
    #[error("its bounds overlap another function's")]
    Overlapping,
    #[error("it falls through into the next function")]
    FallsThrough,
    #[error("it calls into its own middle, as a retpoline does")]
    CallsItsOwnMiddle,
    #[error("its code is read as data")]
    ReadAsData,
    #[error("it has text relocations")]
    TextRelocation,
    #[error("a table in data lists its instructions")]
    Listed,
    #[error("it has a USDT probe that cannot move")]
    Probed,
    #[error("it lies between addresses that the program uses as bounds")]
    Bounded,
    #[error("a function that it calls reads, compares or changes its return address")]
    ReturnAddress,
    #[error("it is known by a return address that the program compares")]
    ComparesReturnAddress,
    #[error("it is an entry of a jump table, as -fsanitize=cfi makes")]
    JumpTableEntry,
    #[error("it is the old body of a function that was moved")]
    OldBody,
    #[error("an indirect jump in it is not understood")]
    UnknownJump,
    #[error("its indirect jumps have more than its share of the file's ten million targets")]
    TooManyEdges,
    #[error("its counters would take the file past 256 MiB of them")]
    TooManyCounters,
    #[error("it computes with label addresses")]
    LabelArithmetic,
    #[error("it hands out the address of a label")]
    LabelEscapes,
    #[error("not every source of its label addresses is known")]
    LabelSources,
    #[error("its unwind information cannot be moved")]
    Unwinding,
    #[error("its exception tables are not understood")]
    ExceptionTables,
}
