//! `restitch dump --json` as types. Add fields as tests come to need them.

use std::path::Path;

use serde::Deserialize;

use super::Run;

#[derive(Deserialize)]
pub struct Dump {
    pub functions: Vec<Function>,
}

#[derive(Deserialize)]
pub struct Function {
    pub name: String,
    pub aliases: Vec<String>,
    pub unit: Option<String>,
    pub address: u64,
    /// `map` or `offset`.
    pub ids: String,
    pub skipped: Option<String>,
    pub parts: Vec<Part>,
    pub tables: Vec<Table>,
    pub blocks: Vec<Block>,
}

#[derive(Deserialize, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Table {
    pub address: u64,
    pub entries: u64,
    pub kind: String,
}

#[derive(Deserialize)]
pub struct Part {
    pub address: u64,
    pub size: u64,
}

#[derive(Deserialize)]
pub struct Block {
    pub id: u32,
    pub address: u64,
    pub size: u64,
    pub landing_pad: bool,
    pub clonable: bool,
    pub indirect_jump: bool,
    pub successors: Vec<u32>,
    #[serde(default)]
    pub leaf_callees: Vec<String>,
    #[serde(default)]
    pub partial_callees: Vec<String>,
}

impl Dump {
    #[track_caller]
    pub fn function(&self, name: &str) -> &Function {
        let mut functions = self.functions.iter();
        functions
            .find(|it| it.names().any(|it| it == name))
            .expect(name)
    }

    pub fn containing(&self, address: u64) -> Option<&Function> {
        self.functions.iter().find(|it| it.contains(address))
    }
}

impl Function {
    pub fn contains(&self, address: u64) -> bool {
        let holds = |part: &Part| (part.address..part.address + part.size).contains(&address);
        self.parts.iter().any(holds)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        let names = std::iter::once(&self.name).chain(&self.aliases);
        names.map(String::as_str)
    }

    pub fn is_mapped(&self) -> bool {
        self.ids == "map"
    }
}

#[track_caller]
pub fn dump(binary: &Path) -> Dump {
    restitch!["dump", binary, "--json"]
        .outcome()
        .assert_exit(0)
        .json()
}
