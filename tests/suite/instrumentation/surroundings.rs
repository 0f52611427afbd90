//! The instrumented copy runs wherever the input does, and says when it loses counts.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Counts, instrument, plugin};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("instrumentation::resource_limits", resource_limits),
        trial("instrumentation::seccomp", seccomp),
        trial("instrumentation::bus_errors", bus_errors),
        trial("instrumentation::lost_variable", lost_variable),
        trial("instrumentation::static_surroundings", static_program),
        trial("instrumentation::many_counters", many_counters),
    ]
}

/// `restricted.c`, and an instrumented copy.
struct Restricted {
    input: PathBuf,
    counting: PathBuf,
    counts: PathBuf,
}

impl Restricted {
    fn build(dir: &Path) -> Self {
        let input = compile(dir, "inputs/restricted.c", "gcc -O2 -DLOADS", "");
        Self::of(input)
    }

    fn of(input: PathBuf) -> Self {
        let counting = input.with_file_name("counting");
        let counts = instrument(&input, &counting, &[]);
        Self {
            input,
            counting,
            counts,
        }
    }

    /// Runs a script with each file as `$0` and the input as `$1`. Both must end and print alike.
    /// Returns what the copy says besides.
    #[track_caller]
    fn alike(&self, script: &str) -> String {
        let run = |file: &Path| {
            fs::write(&self.counts, "").unwrap();
            let mut command = cmd!["bash", "-c", script, file, self.input];
            command.current_dir(self.input.parent().unwrap()).outcome()
        };
        let (expected, actual) = (run(&self.input), run(&self.counting));
        assert!(!expected.stdout.is_empty(), "{expected}");
        let is_alike = (actual.status, &actual.stdout) == (expected.status, &expected.stdout);
        assert!(is_alike, "{actual}\ndiffers from {expected}");
        actual.stderr
    }

    fn calls_of(&self, function: &str) -> u64 {
        Counts::read(&self.input, &self.counts).calls_of(function)
    }
}

#[track_caller]
fn assert_has(message: &str, words: &str) {
    assert!(message.contains(words), "no {words:?} in {message:?}");
}

fn resource_limits(dir: &Path) {
    let program = Restricted::build(dir);
    for blocks in [0, 1, 12] {
        let script = format!("ulimit -f {blocks}; $0 nothing");
        assert_has(&program.alike(&script), "ulimit -f");
    }
    // Nor does complaining kill it.
    program.alike("ulimit -f 0; $0 nothing 2>log");
    program.alike("exec 2> >(:); wait $!; RESTITCH_COUNTS=no/file $0 nothing");
    for mode in ["lock", "roots"] {
        assert_eq!(program.alike(&format!("$0 {mode}")), "");
        assert_eq!(program.calls_of("after"), 1);
    }
}

fn seccomp(dir: &Path) {
    let program = Restricted::build(dir);
    assert_eq!(program.alike("$0 allow-list"), "");
    assert_eq!(program.calls_of("after"), 2);

    assert_has(&program.alike("$1 launch $0 nothing"), "seccomp");
    let trusting = "RESTITCH_TRUST_SECCOMP=1 $1 launch-freely $0 nothing";
    assert_eq!(program.alike(trusting), "");
    assert_eq!(program.calls_of("after"), 1);

    let mut command = cmd![
        program.input,
        "launch-freely",
        restitch_path(),
        "optimize",
        program.input
    ];
    command
        .arg("-o")
        .arg(dir.join("out"))
        .args(["--", "{}", "nothing"])
        .text();

    // A library cannot tell what its host will do.
    let library = plugin(dir);
    let counts = instrument(&library, &dir.join("library"), &[]);
    let run = |file: &Path| cmd![program.input, "confine-plugin", file].outcome();
    run(&dir.join("library")).assert_same_as(run(&library).assert_exit(0));
    assert_eq!(Counts::read(&library, &counts).calls_of("work"), 1);
}

fn bus_errors(dir: &Path) {
    let program = Restricted::build(dir);
    assert_has(&program.alike("$0 truncate counting.counts"), "truncated");
    for script in ["$0 fault", "$0 raise", "trap '' BUS; $0 raise"] {
        program.alike(&format!("ulimit -c 0; {script}; echo $?"));
    }
    // The handlers of several files pass a signal on, even once a library is gone.
    instrument(&plugin(dir), &dir.join("library"), &[]);
    let script = "ulimit -c 0; $0 unload ./library; echo $?";
    let status = cmd!["bash", "-c", script, program.counting]
        .current_dir(dir)
        .text();
    assert_eq!(status.lines().last(), Some("135"));
}

fn lost_variable(dir: &Path) {
    let program = Restricted::build(dir);
    let (library, folder) = (plugin(dir), dir.join("folder"));
    instrument(&library, &dir.join("library"), &[]);
    fs::create_dir(&folder).unwrap();
    let mut command = cmd![program.input, "retitle", dir.join("library")];
    command.env("RESTITCH_COUNTS", &folder).text();
    let counts = Counts::read(&library, &folder.join("library.counts"));
    assert_eq!(counts.calls_of("work"), 1);

    program.alike("RESTITCH_COUNTS=folder $0 clear");
    let (first, saved) = (folder.join("counting.counts"), dir.join("saved"));
    let mut command = restitch!["profile", program.input, "-o", saved, first];
    let warning = format!("{} has counts too", program.counts.display());
    command.outcome().assert_exit(0).assert_stderr_has(&warning);
    assert_eq!(command.arg(&program.counts).outcome().stderr, "");
}

fn static_program(dir: &Path) {
    let program = Restricted::of(compile(dir, "inputs/restricted.c", "gcc -O2", "-static"));
    assert_has(
        &program.alike("$1 launch-without-files $0 nothing"),
        "seccomp",
    );

    // There is no /proc in the jail, and the path of the counts file leads nowhere.
    let jail = "$0 jail . /$(basename $0)";
    assert_has(&program.alike(jail), "root folder");
    let counts = dir.join("inside");
    fs::write(&counts, "").unwrap();
    cmd!["chmod", "666", counts].text();
    assert_eq!(program.alike(&format!("RESTITCH_COUNTS=inside {jail}")), "");
    assert_eq!(Counts::read(&program.input, &counts).calls_of("main"), 2);

    let (output, saved) = (dir.join("out"), dir.join("saved"));
    let mut command = restitch![
        "optimize",
        program.input,
        "-o",
        output,
        "--save-profile",
        saved
    ];
    let training = ["--", "{}", "jail", "{dir}", "/restricted"];
    let outcome = command.args(training).outcome();
    assert!(!outcome.assert_exit(0).stderr.contains("not counted"));
    assert_has(&fs::read_to_string(saved).unwrap(), "\nf after\n");
}

/// Jumps that share their targets have a counter for each pair, far more than their code suggests.
fn many_counters(dir: &Path) {
    const HANDLERS: usize = 150;
    let all = |each: &dyn Fn(usize) -> String| String::from_iter((0..HANDLERS).map(each));
    let labels = all(&|number| format!("&&h{number},"));
    let handlers = all(&|number| {
        format!("h{number}: asm(\"add ${number},%0\" : \"+r\"(sum)); goto *labels[*code++];\n")
    });
    let text = format!(
        "#include <stdio.h>\n\
         __attribute__((noipa)) long run(unsigned char *code) {{\n\
         static void *labels[] = {{{labels} &&end}}; long sum = 0; goto *labels[*code++];\n\
         {handlers} end: return sum; }}\n\
         int main(void) {{ printf(\"%ld\", run((unsigned char[]){{3, 149, 0, {HANDLERS}}})); }}\n"
    );
    let (source, counting) = (dir.join("threaded.c"), dir.join("counting"));
    fs::write(&source, text).unwrap();
    let input = compile(dir, source, "gcc -O2 -fno-gcse", "");
    let counts = instrument(&input, &counting, &[]);
    assert_same_run(&input, &counting, &[]);
    assert!(counts.metadata().unwrap().len() > 8 * (HANDLERS * HANDLERS) as u64);
    let counts = Counts::read(&input, &counts);
    assert_eq!((counts.calls_of("run"), counts.calls_of("main")), (1, 1));
}
