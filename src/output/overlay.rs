//! Small changes to a large file, applied as it is written, so that no whole copy is needed.

use smallvec::SmallVec;

use crate::ids::FileOffset;

/// The kernel caches a file in pieces no larger than those that it was written in.
pub(super) const WINDOW: u64 = super::HUGE_PAGE;

/// Where two changes overlap, the later one counts.
#[derive(Default)]
pub(super) struct Overlay {
    /// For each window of the file, the changes in it.
    windows: Vec<Vec<(FileOffset, SmallVec<[u8; 16]>)>>,
}

impl Overlay {
    pub(super) fn write(&mut self, offset: FileOffset, bytes: &[u8]) {
        for (offset, bytes) in by_window(offset, bytes) {
            let window = (offset.0 / WINDOW) as usize;
            if window >= self.windows.len() {
                self.windows.resize_with(window + 1, Vec::new);
            }
            self.windows[window].push((offset, SmallVec::from_slice(bytes)));
        }
    }

    /// Whether the `size` bytes from `offset` on lie in a window with changes.
    pub(super) fn may_change(&self, offset: FileOffset, size: usize) -> bool {
        self.near(offset, size).next().is_some()
    }

    /// Changes `bytes`, which lie at `offset`.
    pub(super) fn apply(&self, offset: FileOffset, bytes: &mut [u8]) {
        let end = offset + bytes.len() as u64;
        for (at, new) in self.near(offset, bytes.len()) {
            let (from, to) = (offset.max(*at), end.min(*at + new.len() as u64));
            if from < to {
                bytes[(from - offset) as usize..(to - offset) as usize]
                    .copy_from_slice(&new[(from - *at) as usize..(to - *at) as usize]);
            }
        }
    }

    fn near(
        &self,
        offset: FileOffset,
        size: usize,
    ) -> impl Iterator<Item = &(FileOffset, SmallVec<[u8; 16]>)> {
        let end = (offset.0 + size as u64).div_ceil(WINDOW);
        let windows = self.windows.iter().take(end as usize);
        windows.skip((offset.0 / WINDOW) as usize).flatten()
    }
}

/// Cuts `bytes`, which lie at `offset`, where windows end.
pub(super) fn by_window(
    mut offset: FileOffset,
    mut bytes: &[u8],
) -> impl Iterator<Item = (FileOffset, &[u8])> {
    std::iter::from_fn(move || {
        let size = bytes.len().min((WINDOW - offset.0 % WINDOW) as usize);
        let piece = (offset, bytes.split_off(..size)?);
        offset = offset + size as u64;
        (size > 0).then_some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_apply_in_order_and_across_windows() {
        let mut overlay = Overlay::default();
        overlay.write(FileOffset(WINDOW - 2), b"abcd");
        overlay.write(FileOffset(WINDOW + 1), b"XY");
        let mut bytes = *b".....";
        overlay.apply(FileOffset(WINDOW - 1), &mut bytes);
        assert_eq!(&bytes, b"bcXY.");
        assert!(!overlay.may_change(FileOffset(2 * WINDOW), 9));
    }
}
