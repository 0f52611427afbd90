//! What a test program declares in its `//! key: words` lines, and the builds that follow from it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

const KEYS: [&str; 13] = [
    "compilers",
    "levels",
    "linkers",
    "modes",
    "flags",
    "clang-flags",
    "gcc-flags",
    "with",
    "library",
    "tables",
    "split",
    "skipped",
    "may-stay",
];

#[derive(Clone)]
pub struct Declaration {
    pub source: PathBuf,
    lines: Vec<(String, String)>,
}

/// One way to build a program.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Build {
    /// `map` (clang with an address map), `clang` or `gcc`.
    pub compiler: String,
    pub level: String,
    pub linker: String,
    pub mode: String,
    /// Which of the `flags` lines applies.
    pub variant: usize,
    pub stripped: bool,
}

impl Declaration {
    pub fn read(source: &Path) -> Self {
        let text = fs::read_to_string(source).unwrap();
        let declared = text.lines().filter_map(|line| line.strip_prefix("//! "));
        let lines = declared.map(|line| match line.split_once(':') {
            Some((key, value)) if KEYS.contains(&key) => (key.to_owned(), value.trim().to_owned()),
            _ => panic!("{}: unknown declaration {line:?}", source.display()),
        });
        Self {
            source: source.to_owned(),
            lines: lines.collect(),
        }
    }

    pub fn lines(&self, key: &str) -> Vec<&str> {
        let lines = self.lines.iter().filter(|line| line.0 == key);
        lines.map(|line| line.1.as_str()).collect()
    }

    pub fn words(&self, key: &str) -> Vec<&str> {
        self.lines(key)
            .into_iter()
            .flat_map(str::split_whitespace)
            .collect()
    }

    /// Every compiler at every level, while the other choices rotate. They start at `offset`, so that
    /// different programs cover different combinations. `RESTITCH_FULL_MATRIX` asks for them all.
    pub fn builds(&self, offset: usize) -> BTreeSet<Build> {
        let choices = |key, all: &'static str| {
            let words = self.words(key);
            if words.is_empty() {
                all.split(' ').collect()
            } else {
                words
            }
        };
        let compilers = choices("compilers", "map clang gcc");
        let levels = choices("levels", "-O0 -O2 -Os");
        let linkers = choices("linkers", "bfd lld mold");
        let modes = choices("modes", "pie fixed static static-pie shared");
        let flags = self.lines("flags");
        let variants = flags.len().max(1);
        let build = |[compiler, level, linker, mode, variant, stripped]: [usize; 6]| {
            let variant = variant % variants;
            let packs = flags
                .get(variant)
                .is_some_and(|it| it.contains("pack-relative-relocs"));
            let linker = match linkers[linker % linkers.len()] {
                // The C library refuses to load the RELR tables of mold 1.10.
                "mold" if packs => "bfd",
                linker => linker,
            };
            Build {
                compiler: compilers[compiler % compilers.len()].to_owned(),
                level: levels[level % levels.len()].to_owned(),
                linker: linker.to_owned(),
                mode: modes[mode % modes.len()].to_owned(),
                variant,
                stripped: stripped % 2 == 1,
            }
        };

        let sizes = [
            compilers.len(),
            levels.len(),
            linkers.len(),
            modes.len(),
            variants,
            2,
        ];
        if env::var_os("RESTITCH_FULL_MATRIX").is_some() {
            let digits = |mut rest: usize| {
                sizes.map(|size| {
                    let digit = rest % size;
                    rest /= size;
                    digit
                })
            };
            return (0..sizes.iter().product()).map(digits).map(build).collect();
        }
        let count = (compilers.len() * levels.len()).max(5);
        let rotate = |case: usize| {
            let (level, turn) = (case / compilers.len(), case + offset);
            let stripped = usize::from((turn + 2 * level).is_multiple_of(3));
            [case, level, turn + level, turn, turn + case / 6, stripped]
        };
        (0..count).map(rotate).map(build).collect()
    }
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            compiler,
            level,
            linker,
            mode,
            variant,
            stripped,
        } = self;
        let stripped = if *stripped { "-stripped" } else { "" };
        write!(
            f,
            "{compiler}{level}-{linker}-{mode}-flags{variant}{stripped}"
        )
    }
}
