//! What a CI job gets to read: failed checks, Markdown, and names that must stay text.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("reporting::documented_job", documented_job),
        trial("reporting::failed_checks", failed_checks),
        trial("reporting::names_stay_text", names_stay_text),
    ]
}

/// As GitHub would show it, with raw HTML let through.
fn rendered(dir: &Path, markdown: &str) -> String {
    let path = dir.join("summary.md");
    fs::write(&path, markdown).unwrap();
    cmd![
        "cmark-gfm",
        "--unsafe",
        "-e",
        "table",
        "-e",
        "autolink",
        path
    ]
    .text()
}

/// Runs the steps of docs/comparing.md as a runner would, from an archive of `scripts/dist.sh`.
fn documented_job(dir: &Path) {
    let mut pack = cmd![repository("scripts/dist.sh"), "--binary", restitch_path()];
    pack.arg("--out").arg(dir.join("dist")).arg("tar").text();
    let archive = files_in(&dir.join("dist")).into_iter();
    let archive = archive.filter(|it| it.extension().is_some_and(|it| it == "gz"));
    let url = format!("file://{}", Vec::from_iter(archive)[0].display());
    fs::copy(testdata("sample/sample"), dir.join("app")).unwrap();

    let page = fs::read_to_string(repository("docs/comparing.md")).unwrap();
    let job = page.split("```yaml").nth(1).unwrap();
    for step in job.split("run: |\n").skip(1) {
        let script = step
            .lines()
            .take_while(|it| it.starts_with(&" ".repeat(10)));
        let added = fs::read_to_string(dir.join("path")).unwrap_or_default();
        cmd![
            "bash",
            "-eo",
            "pipefail",
            "-c",
            Vec::from_iter(script).join("\n")
        ]
        .current_dir(dir)
        .env("PATH", added.replace('\n', ":") + "/usr/bin:/bin")
        .env("RESTITCH_URL", &url)
        .env("RUNNER_TEMP", dir)
        .env("GITHUB_PATH", dir.join("path"))
        .env("GITHUB_STEP_SUMMARY", dir.join("steps.md"))
        .text();
    }
    let summary = rendered(dir, &fs::read_to_string(dir.join("steps.md")).unwrap());
    assert!(summary.starts_with("<h3>restitch optimize"), "{summary}");
    for wanted in [
        "<h3>restitch bench",
        "<td>wall time</td>",
        "<h3>restitch diff",
        "<td>taken branches</td>",
        "<td><code>chain_length</code></td>",
    ] {
        assert!(summary.contains(wanted), "{wanted} in {summary}");
    }
    for file in ["layout.html", "restitch/share/man/man1/restitch.1.gz"] {
        assert!(dir.join(file).exists(), "{file}");
    }
}

fn failed_checks(dir: &Path) {
    let (sample, output) = (testdata("sample/sample"), dir.join("output"));
    let optimize = |options: &[&str], command: &str| {
        let mut optimize = restitch!["optimize", sample, "-o", output];
        optimize
            .args(options)
            .args(["--", "sh", "-c", command])
            .outcome()
    };
    let grown: Value = optimize(&["--max-growth=1", "--json"], "{}")
        .assert_exit(1)
        .json();
    assert!(grown["failure"].as_str().unwrap().contains("would grow"));
    assert!(grown["size_after"].as_u64() > grown["size_before"].as_u64());
    let untrained: Value = optimize(&["--json"], "{}; false").assert_exit(1).json();
    assert!(untrained["failure"].as_str().unwrap().contains("training"));

    let outcome = optimize(&["--max-growth=1", "--markdown"], "{}");
    let page = rendered(dir, &outcome.assert_exit(1).stdout);
    assert!(
        page.contains("100.0%</td>") && page.contains("would grow"),
        "{page}"
    );
    let both = optimize(&["--json", "--markdown"], "{}");
    assert_eq!(both.assert_exit(2).stdout, "");
    assert!(!output.exists());
    let passed: Value = optimize(&["--json"], "{}").assert_exit(0).json();
    assert_eq!(passed.get("failure"), Some(&Value::Null));
}

fn names_stay_text(dir: &Path) {
    const NAME: &str = "a\nforged` \\| | <b>@x</b> www.example.org ``\u{202e}";
    let (input, output) = (dir.join("in\nforged"), dir.join("output"));
    let sample = testdata("sample/sample");
    let address = dump(&sample)
        .functions
        .into_iter()
        .find(|it| it.name == "chain_length");
    let profile = format!("v1\nf fn_{:x}\nc 0 6\n", address.unwrap().address);
    let rename = format!("--redefine-sym=chain_length={NAME}");
    llvm!["llvm-objcopy", rename, sample, input].text();
    rewrite(&input, profile, &output, &[]);
    for mut command in [
        restitch!["dump", input],
        restitch!["dump", input, "--function", NAME],
        restitch!["diff", input, output, "-v"],
        restitch!["diff", input, output, "--function", NAME],
        restitch!["diff", input, output, "--function", NAME, "--markdown"],
        restitch!["dump", input, "--function", "b\nforged"],
    ] {
        let outcome = command.outcome();
        let text = format!("{}{}", outcome.stdout, outcome.stderr);
        assert!(text.contains("forged"), "{text}");
        assert!(
            !text.contains("\nforged") && !text.contains('\u{202e}'),
            "{text}"
        );
    }
    assert_eq!(diff(&input, &output, None)["functions"][0]["name"], NAME);
    let page = rendered(dir, &restitch!["diff", input, output, "--markdown"].text());
    let cell = r"<td><code>a\nforged` \u{5c}| | &lt;b&gt;@x&lt;/b&gt; www.example.org ``\u{202e}</code></td>";
    assert!(page.contains(cell), "{page}");
}
