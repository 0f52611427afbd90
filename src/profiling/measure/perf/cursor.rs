//! Reading the numbers and records of `perf.data`, with every size checked.

/// Why a file cannot be read, worded to follow its name.
pub(super) type Result<T> = std::result::Result<T, &'static str>;

pub(super) const DAMAGED: &str = "is cut short or damaged; record it again";

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub(super) &'a [u8]);

impl<'a> Cursor<'a> {
    pub(super) fn take(&mut self, bytes: u64) -> Result<Self> {
        let taken = usize::try_from(bytes)
            .ok()
            .and_then(|n| self.0.split_off(..n));
        taken.map(Self).ok_or(DAMAGED)
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N as u64)?.0.try_into().map_err(|_| DAMAGED)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub(super) fn after(mut self, bytes: u64) -> Result<Self> {
        self.take(bytes).map(|_| self)
    }

    /// Reads an offset and a size, and gives that part of `file`.
    pub(super) fn section(&mut self, file: Self) -> Result<Self> {
        file.after(self.u64()?)?.take(self.u64()?)
    }

    pub(super) fn string(self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub(super) fn record(&mut self) -> Result<RawRecord<'a>> {
        let kind = self.u32()?;
        let misc = u16::from_le_bytes(self.array()?);
        let size = u16::from_le_bytes(self.array()?);
        let body = self.take(size.checked_sub(8).ok_or(DAMAGED)?.into())?;
        Ok(RawRecord { kind, misc, body })
    }
}

#[derive(Clone, Copy)]
pub(super) struct RawRecord<'a> {
    pub(super) kind: u32,
    pub(super) misc: u16,
    pub(super) body: Cursor<'a>,
}
