//! The programs of `testdata/programs`, each built in several ways, shuffled, poisoned, instrumented
//! and run.

mod declaration;
mod expectations;

use std::fs;
use std::path::{Path, PathBuf};

use declaration::Build;
pub use declaration::Declaration;

use crate::instrumentation::instrument;
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for source in files_in(&testdata("programs")) {
        let is_c = source
            .extension()
            .is_some_and(|it| it == "c" || it == "cpp");
        if !is_c || !fs::read_to_string(&source).unwrap().contains("int main(") {
            continue;
        }
        let declaration = Declaration::read(&source);
        let stem = source.file_stem().unwrap().to_str().unwrap();
        for build in declaration.builds(usize::from(seed_of(stem) as u8)) {
            let name = format!("programs::{stem}::{build}");
            let (declaration, seed) = (declaration.clone(), seed_of(&name));
            trials.push(trial(name, move |dir| {
                check(dir, &declaration, &build, seed)
            }));
        }
    }
    trials
}

/// A linked file in the folder `in`, with the objects of ours that went into it.
struct Linked {
    name: &'static str,
    objects: Vec<PathBuf>,
}

fn check(dir: &Path, declaration: &Declaration, build: &Build, seed: u64) {
    let [input, output, poisoned] = ["in", "out", "poisoned"].map(|name| dir.join(name));
    for folder in [&input, &output, &poisoned] {
        fs::create_dir(folder).unwrap();
    }
    let files = link_all(&input, declaration, build);
    let run = |folder: &Path| {
        let mut command = limited(20, folder.join("program"));
        command.env("LD_LIBRARY_PATH", folder).outcome()
    };

    let expected = run(&input);
    assert!(!expected.assert_exit(0).stdout.is_empty());

    for Linked { name, objects } in &files {
        let file = input.join(name);
        if objects.is_empty() {
            fs::hard_link(&file, output.join(name)).unwrap();
            fs::hard_link(&file, poisoned.join(name)).unwrap();
            continue;
        }
        let ours = expectations::own_functions(&file, objects);
        if build.stripped {
            fs::copy(&file, file.with_added_extension("symbols")).unwrap();
            cmd!["strip", file].text();
        }
        // The libraries of a static build are the same at every level, and most of its cost.
        let wanted = |it: &Function| build.level == "-O2" || ours.iter().any(|own| own.is_in(it));
        let shuffled = shuffle_where(&file, seed, &output.join(name), wanted);
        let must_stay_out = expectations::check(declaration, build, &ours, &shuffled);
        // The C library's assembly jumps into the middle of other functions, whose old bodies then run.
        let trapped = shuffled.poisoned_where(|it| must_stay_out.contains(&it.address));
        fs::rename(trapped, poisoned.join(name)).unwrap();
    }

    run(&output).assert_same_as(&expected);
    run(&poisoned).assert_same_as(&expected);

    if seed & 32 == 0 {
        for Linked { name, .. } in files.iter().filter(|file| !file.objects.is_empty()) {
            let profile =
                fs::read_to_string(output.join(name).with_added_extension("profile")).unwrap();
            rewrite(
                &input.join(name),
                with_cold_left_behind(&profile),
                &output.join(name),
                &[],
            );
        }
        run(&output).assert_same_as(&expected);
    }

    // The C library is the same in every static build, and takes long to instrument.
    if !build.mode.starts_with("static") || seed.is_multiple_of(16) {
        let options: &[&str] = if seed & 16 == 0 { &[] } else { &["--atomic"] };
        for Linked { name, .. } in files.iter().filter(|file| !file.objects.is_empty()) {
            instrument(&input.join(name), &output.join(name), options);
        }
        run(&output).assert_same_as(&expected);
    }
}

fn link_all(dir: &Path, declaration: &Declaration, build: &Build) -> Vec<Linked> {
    let is_cpp = declaration.source.extension().unwrap() == "cpp";
    let (driver, own_flags) = match (build.compiler.as_str(), is_cpp) {
        ("gcc", false) => ("gcc", "gcc-flags"),
        ("gcc", true) => ("g++", "gcc-flags"),
        (_, false) => ("clang-22", "clang-flags"),
        (_, true) => ("clang++-22", "clang-flags"),
    };
    let variant = declaration.lines("flags").get(build.variant).copied();
    let mut flags = declaration.words(own_flags);
    flags.extend(variant.unwrap_or_default().split_whitespace());

    let compile = |source: &Path, model: &str| {
        let mut command = vec![driver, &build.level, model];
        if build.compiler == "map" {
            command.push("-fbasic-block-address-map");
        }
        command.extend(
            flags
                .iter()
                .filter(|it| !it.starts_with("-Wl,") && **it != "-rdynamic"),
        );
        object(source, &command.join(" "))
    };
    let mut files = Vec::new();
    let mut link_file = |name, objects: Vec<PathBuf>, mode: &str| {
        let linker = format!(
            "{} {mode} -L{} {}",
            linker_option(&build.linker),
            dir.display(),
            flags.join(" ")
        );
        link(&objects, &format!("{driver} {linker}"), &dir.join(name));
        files.push(Linked { name, objects });
    };
    let beside = |name| declaration.source.with_file_name(name);

    let (model, mode) = model_and_mode(&build.mode);
    let mut objects = vec![compile(&declaration.source, model)];
    objects.extend(
        declaration
            .words("with")
            .into_iter()
            .map(|name| compile(&beside(name), model)),
    );
    if build.mode == "shared" {
        // Even `main` is in the library.
        link_file("libours.so", objects, mode);
        link_file("program", Vec::new(), "-lours");
    } else if let [library] = declaration.words("library")[..] {
        link_file(
            "libours.so",
            vec![compile(&beside(library), "-fPIC")],
            "-shared",
        );
        link_file("program", objects, &format!("{mode} -lours"));
    } else {
        link_file("program", objects, mode);
    }
    files
}
