//! LLVM's identifier for a local function: the first 8 bytes of the MD5 of `FILE;NAME`.

/// Whether it is that of `name` in `unit`, which may have been compiled with `./` in front.
pub(crate) fn is_of(guid: u64, unit: &str, name: &str) -> bool {
    let hash = |prefix| md5::compute(format!("{prefix}{unit};{name}"));
    ["", "./"]
        .into_iter()
        .any(|prefix| hash(prefix).starts_with(&guid.to_le_bytes()))
}
