//! Profiles that are stored with gzip.

use std::borrow::Cow;
use std::io::{self, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;

use super::{Profile, ProfileError};

const MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_UNPACKED_BYTES: u64 = 1 << 30;

pub(super) fn is_packed(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC)
}

pub(super) fn unpacked<'a>(
    bytes: &'a [u8],
    file_name: &str,
) -> Result<Cow<'a, [u8]>, ProfileError> {
    if !is_packed(bytes) {
        return Ok(bytes.into());
    }
    let mut text = Vec::new();
    let mut decoder = MultiGzDecoder::new(bytes).take(MAX_UNPACKED_BYTES + 1);
    let message = match decoder.read_to_end(&mut text) {
        Ok(_) if decoder.limit() > 0 => return Ok(text.into()),
        Ok(_) => "the file unpacks to more than 1 GiB".to_owned(),
        Err(cause) => format!("the gzip data is cut short or damaged: {cause}"),
    };
    Err(ProfileError::new(file_name, 1, "", 0..0, &message))
}

impl Profile {
    /// Writes what a file at `path` should hold: the text, with gzip if the name ends in `.gz`.
    pub(crate) fn write_as(&self, path: &Path, out: &mut (dyn Write + Send)) -> io::Result<()> {
        if path.extension().is_none_or(|it| it != "gz") {
            return self.write_to(out);
        }
        let mut encoder = GzEncoder::new(out, Compression::default());
        self.write_to(&mut encoder)?;
        encoder.finish().map(drop)
    }
}
