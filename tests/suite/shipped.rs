//! The cheap part of `scripts/shipped.py`: Debian's stripped binaries, through `optimize`.

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let check = |subject: &'static str| {
        trial(format!("shipped::{subject}"), move |dir| {
            let table = limited(600, repository("scripts/shipped.py"))
                .args([subject, "--keep"])
                .arg(dir.join("work"))
                .env("RESTITCH_BIN", restitch_path())
                .env("PYTHON_TESTS", "class generators grammar scope with")
                .text();
            assert!(table.contains(&format!("| {subject} |")), "{table}");
        })
    };
    vec![check("python"), check("libsqlite3")]
}
