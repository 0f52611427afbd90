//! The records that `perf record -z` compresses.
//!
//! The bodies of a file's compressed records continue one zstd stream, and so do the records inside
//! it. perf flushes that stream but never ends it, and may stop within a block.

use std::io::Read;

use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// Real recordings shrink at most some hundred times. zstd itself allows over 30,000.
const MAX_RATIO: usize = 2000;
const BLOCK_HEADER_SIZE: usize = 3;
const EMPTY_LAST_BLOCK: [u8; BLOCK_HEADER_SIZE] = [1, 0, 0];
const REPEATED_BYTE: usize = 1;
const CHECKSUM_SIZE: u64 = 4;

/// `None` if the stream is damaged.
pub(super) fn unpack(mut stream: &[u8]) -> Option<Vec<u8>> {
    let limit = stream.len().saturating_mul(MAX_RATIO);
    let (mut decoder, mut records) = (FrameDecoder::new(), Vec::new());
    while !stream.is_empty() {
        decoder.reset(&mut stream).ok()?;
        while !decoder.is_finished() {
            let one = BlockDecodingStrategy::UptoBlocks(1);
            if starts_with_block(stream) {
                decoder.decode_blocks(&mut stream, one).ok()?;
            } else {
                // The decoder keeps a window's worth back until the frame ends.
                let end = EMPTY_LAST_BLOCK.chain(std::io::repeat(0).take(CHECKSUM_SIZE));
                decoder.decode_blocks(end, one).ok()?;
                stream = &[];
            }
            decoder.collect_to_writer(&mut records).ok()?;
            (records.len() <= limit).then_some(())?;
        }
    }
    Some(records)
}

fn starts_with_block(stream: &[u8]) -> bool {
    let Some((&[a, b, c], rest)) = stream.split_first_chunk() else {
        return false;
    };
    let header = u32::from_le_bytes([a, b, c, 0]) as usize;
    let size = match header >> 1 & 3 {
        REPEATED_BYTE => 1,
        _ => header >> 3,
    };
    size <= rest.len()
}
