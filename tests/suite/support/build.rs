//! Making inputs: our own sources, and the real programs of `scripts/corpus.sh`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::{Outcome, Run, limited, llvm_tool, repository, scratch, testdata};

/// The usual input: optimised, with an address map.
pub const MAPPED_CLANG: &str = "clang-22 -O2 -g -fbasic-block-address-map";

/// Compiles a source (below `testdata`, or absolute) with `compiler`, a command with its flags.
///
/// The unit's name is the bare file name. The object is cached by command and by the contents of the
/// source and the headers beside it, so tests may ask for the same one freely. Do not change it.
pub fn object(source: impl AsRef<Path>, compiler: &str) -> PathBuf {
    let source = testdata(source);
    let (folder, name) = (source.parent().unwrap(), source.file_name().unwrap());
    let mut key = blake3::Hasher::new();
    key.update(format!("{compiler} {}", source.display()).as_bytes());
    for file in files_in(folder) {
        if file == source || file.extension().is_some_and(|it| it == "h") {
            key.update(&fs::read(file).unwrap());
        }
    }
    let cache = scratch().with_file_name("objects");
    fs::create_dir_all(&cache).unwrap();
    let object = cache.join(format!(
        "{}-{:.16}.o",
        name.display(),
        key.finalize().to_hex()
    ));

    let lock = File::create(object.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !object.exists() {
        let partial = object.with_extension("partial");
        let mut words = compiler.split_whitespace();
        let mut command = cmd![words.next().unwrap(), "-c", name, "-o", partial];
        command.args(words).current_dir(folder).text();
        fs::rename(partial, &object).unwrap();
    }
    object
}

/// Links objects with `linker`: a compiler driver and its flags, which follow the objects.
pub fn link(objects: &[PathBuf], linker: &str, output: &Path) -> PathBuf {
    let mut words = linker.split_whitespace();
    let mut command = cmd![words.next().unwrap(), "-o", output];
    command.args(objects).args(words).text();
    output.to_owned()
}

/// The driver's option for `bfd`, `lld` or `mold`. GCC must be told where LLVM keeps lld.
pub fn linker_option(linker: &str) -> String {
    format!("-fuse-ld={linker} -B{}", llvm_tool("").display())
}

/// The compiler's flag and the linker's for a link mode.
pub fn model_and_mode(mode: &str) -> (&'static str, &'static str) {
    match mode {
        "pie" => ("-fPIE", "-pie"),
        "fixed" => ("-fno-pic", "-no-pie"),
        "static" => ("-fno-pic", "-static"),
        "static-pie" => ("-fPIE", "-static-pie"),
        "shared" => ("-fPIC", "-shared"),
        _ => panic!("unknown link mode {mode}"),
    }
}

/// Compiles and links one C or C++ source into `dir`, under the source's stem.
pub fn compile(dir: &Path, source: impl AsRef<Path>, compiler: &str, link_flags: &str) -> PathBuf {
    let source = source.as_ref();
    let is_cpp = source.extension().is_some_and(|it| it == "cpp");
    let linker = format!("{} {link_flags}", if is_cpp { "g++" } else { "gcc" });
    let output = dir.join(source.file_stem().unwrap());
    link(&[object(source, compiler)], &linker, &output)
}

/// Runs versions of `input`. In the mode `shared` it is `libours.so`, and holds `main` too.
pub fn runner(dir: &Path, input: &Path, mode: &str) -> impl Fn(&Path) -> Outcome + use<> {
    let host = (mode == "shared").then(|| link(&[input.to_owned()], "g++", &dir.join("host")));
    let dir = dir.to_owned();
    move |file| match &host {
        None => cmd![file].outcome(),
        Some(host) => {
            fs::copy(file, dir.join("libours.so")).unwrap();
            cmd![host].env("LD_LIBRARY_PATH", &dir).outcome()
        }
    }
}

/// The entries of a folder, sorted.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

/// A real program, whose one argument is a workload. It is shared: write nothing beside it.
pub struct Corpus {
    pub program: PathBuf,
    /// The workload that covers most of the program.
    pub training: PathBuf,
    /// A different workload, of about 250 ms.
    pub timing: PathBuf,
}

/// `name` is what `scripts/corpus.sh` takes: `sqlite`, `lua`, `lua-fixed`, ...
pub fn corpus(name: &str) -> Corpus {
    let path = limited(1800, repository("scripts/corpus.sh"))
        .arg(name)
        .text();
    let extension = if name.starts_with("lua") {
        "lua"
    } else {
        "sql"
    };
    Corpus {
        program: path.trim().into(),
        training: testdata("corpus/train").with_extension(extension),
        timing: testdata("corpus/time").with_extension(extension),
    }
}
