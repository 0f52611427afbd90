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
    #[error("its addresses are listed in {0}")]
    ListedIn(&'static str),
    #[error("it lies in a section whose bounds the program uses")]
    BoundedSection,
    #[error("it is an entry of a jump table, as -fsanitize=cfi makes")]
    JumpTableEntry,
    #[error("it is the old body of a function that was moved")]
    OldBody,
    #[error("it is a built-in of V8, which copies those as it runs")]
    V8Builtin,
    #[error("it uses split stacks")]
    SplitStack,
    #[error("an indirect jump in it is not understood")]
    UnknownJump,
    #[error("its indirect jumps have more than ten million targets in all")]
    TooManyEdges,
    #[error("its counters would take the file past 256 MiB of them")]
    TooManyCounters,
    #[error("it computes with label addresses")]
    LabelArithmetic,
    #[error("not every source of its label addresses is known")]
    LabelSources,
    #[error("its unwind information cannot be moved")]
    Unwinding,
    #[error("its exception tables are not understood")]
    ExceptionTables,
}

impl Skip {
    pub(super) const PROBED: Self = Self::ListedIn("a USDT probe note");
}
