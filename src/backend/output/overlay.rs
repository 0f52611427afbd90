//! Small changes to a large file, applied as it is written, so that no whole copy is needed.

use crate::base::ids::FileOffset;

/// The kernel caches a file in pieces no larger than those that it was written in.
pub(super) const WINDOW: u64 = super::segments::HUGE_PAGE;

/// Where two changes overlap, the later one counts.
#[derive(Default)]
pub(super) struct Overlay {
    windows: Vec<Window>,
}

/// The changes in one window of the file.
#[derive(Default)]
struct Window {
    /// The offset in the window and the size of each.
    places: Vec<(u32, u32)>,
    /// End to end.
    bytes: Vec<u8>,
}

impl Overlay {
    #[inline]
    pub(super) fn write(&mut self, offset: FileOffset, bytes: &[u8]) {
        for (offset, bytes) in by_window(offset, bytes) {
            let number = (offset.0 / WINDOW) as usize;
            if number >= self.windows.len() {
                self.windows.resize_with(number + 1, Window::default);
            }
            let window = &mut self.windows[number];
            (window.places).push(((offset.0 % WINDOW) as u32, bytes.len() as u32));
            window.bytes.extend_from_slice(bytes);
        }
    }

    /// Whether the `size` bytes from `offset` on lie in a window with changes.
    pub(super) fn may_change(&self, offset: FileOffset, size: usize) -> bool {
        (self.near(offset, size)).any(|(_, window)| !window.places.is_empty())
    }

    /// Changes `bytes`, which lie at `offset`.
    pub(super) fn apply(&self, offset: FileOffset, bytes: &mut [u8]) {
        let end = offset + bytes.len() as u64;
        for (number, window) in self.near(offset, bytes.len()) {
            let mut rest = &window.bytes[..];
            for &(place, size) in &window.places {
                let at = FileOffset(number as u64 * WINDOW) + place.into();
                let new = rest.split_off(..size as usize).unwrap_or_default();
                let (from, to) = (offset.max(at), end.min(at + size.into()));
                if from < to {
                    bytes[(from - offset) as usize..(to - offset) as usize]
                        .copy_from_slice(&new[(from - at) as usize..(to - at) as usize]);
                }
            }
        }
    }

    fn near(&self, offset: FileOffset, size: usize) -> impl Iterator<Item = (usize, &Window)> {
        let end = (offset.0 + size as u64).div_ceil(WINDOW);
        let windows = self.windows.iter().enumerate().take(end as usize);
        windows.skip((offset.0 / WINDOW) as usize)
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
