//! Facts about a binary that do not come from restitch.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use object::{Object, ObjectSymbol};
use serde::Deserialize;

use super::Run;

/// The address and size of each defined symbol.
pub fn symbols(binary: &Path) -> BTreeMap<String, (u64, u64)> {
    let bytes = fs::read(binary).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let defined = file.symbols().filter(|it| !it.is_undefined());
    defined
        .map(|it| (it.name().unwrap().to_owned(), (it.address(), it.size())))
        .collect()
}

/// One function's record in an address map.
#[derive(Deserialize)]
pub struct MapRecord {
    #[serde(rename = "At")]
    pub address: u64,
    #[serde(rename = "BB Ranges")]
    pub ranges: Vec<MapRange>,
    /// What `-pgo-analysis-map` added.
    #[serde(rename = "PGO analyses", default)]
    pub analysis: serde_json::Value,
}

#[derive(Deserialize)]
pub struct MapRange {
    #[serde(rename = "Base Address")]
    pub address: u64,
    #[serde(rename = "BB Entries")]
    pub blocks: Vec<MapBlock>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct MapBlock {
    #[serde(rename = "ID")]
    pub id: u32,
    pub offset: u64,
    pub size: u64,
    #[serde(rename = "IsEHPad")]
    pub landing_pad: bool,
}

/// The address map as `llvm-readobj` reads it, which must be without a warning.
#[track_caller]
pub fn address_map(binary: &Path) -> Vec<MapRecord> {
    let outcome = llvm![
        "llvm-readobj",
        "--bb-addr-map",
        "--elf-output-style=JSON",
        binary
    ]
    .outcome();
    assert!(outcome.assert_exit(0).stderr.is_empty(), "{outcome}");
    let files: serde_json::Value = outcome.json();
    let records = files[0]["BBAddrMap"].as_array().expect("an address map");
    records
        .iter()
        .map(|it| MapRecord::deserialize(&it["Function"]).unwrap())
        .collect()
}
