//! A file that is replaced keeps what was set on it, and no result shows or lends more than its source.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::{is_root, is_same_file, job, job_under, mode, sample, shell, tree};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("jobs::replaced_files_keep_their_attributes", attributes),
        trial("jobs::private_files_stay_private", private),
        trial("jobs::private_debug_information", debug_information),
        trial("jobs::links_as_outputs", links),
        trial("jobs::all_files_or_none", all_or_none),
        trial("jobs::stripped_after_patchelf", after_patchelf),
    ]
}

const ACL: &str = "system.posix_acl_access";
const REWRITE: &str = "rewrite sample --profile sample.profile";

/// Lets the owner and user 4321 in, and nobody else.
fn acl() -> Vec<u8> {
    let entries = [
        (1u16, 7u16, !0u32),
        (2, 5, 4321),
        (4, 0, !0),
        (16, 5, !0),
        (32, 0, !0),
    ];
    let bytes = entries.map(|(tag, bits, id)| {
        [
            &tag.to_le_bytes()[..],
            &bits.to_le_bytes(),
            &id.to_le_bytes(),
        ]
        .concat()
    });
    [vec![2, 0, 0, 0], bytes.concat()].concat()
}

fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 200];
    let size = getxattr(path, name, &mut value).ok()?;
    Some(value[..size].to_vec())
}

fn attributes(dir: &Path) {
    let commands = [
        (format!("{REWRITE} -o sample"), ""),
        ("optimize sample --in-place".into(), "./sample"),
    ];
    for (words, script) in commands {
        let program = sample(dir);
        let mut wanted = vec![("user.origin", b"release".to_vec()), (ACL, acl())];
        if is_root() {
            chown(&program, Some(4000), Some(4001)).unwrap();
            // Revision 2, with CAP_NET_BIND_SERVICE permitted.
            let capability = [0x0200_0000u32, 1 << 10, 0, 0, 0].map(u32::to_le_bytes);
            wanted.push(("security.capability", capability.concat()));
        }
        for (name, value) in &wanted {
            setxattr(&program, *name, value, XattrFlags::empty()).unwrap();
        }
        shell(dir, "chmod u+s sample");
        let rights = || {
            program
                .metadata()
                .map(|it| (it.uid(), it.gid(), it.mode()))
                .unwrap()
        };
        let before = rights();
        if is_root() {
            let files = tree(dir);
            job_under(
                dir,
                "setpriv --bounding-set -chown --inh-caps -chown",
                &words,
                script,
            )
            .outcome()
            .assert_exit(2)
            .assert_stderr_has("owner and group (4000:4001)");
            assert!(files.iter().all(|(name, it)| tree(dir)[name] == *it));
        }
        job(dir, &words, script).text();
        assert!(!is_same_file(&program, &testdata("sample/sample")));
        assert_eq!(rights(), before);
        for (name, value) in wanted {
            assert_eq!(
                attribute(&program, name),
                Some(value),
                "{name} after {words}"
            );
        }
    }
}

fn private(dir: &Path) {
    let program = sample(dir);
    shell(
        dir,
        "chmod 4700 sample; echo earlier > public; chmod 644 public; mkdir shared",
    );
    setxattr(
        dir.join("shared"),
        "system.posix_acl_default",
        &acl(),
        XattrFlags::empty(),
    )
    .unwrap();
    for (words, script, result, expected) in [
        ("instrument sample -o counting", "", "counting", 0o700),
        (
            "profile sample sample.counts -o public",
            "",
            "public",
            0o600,
        ),
        ("diff sample sample --html page", "", "page", 0o600),
        (
            "optimize sample -o fast --save-profile saved",
            "{}; cp -p {} seen",
            "saved",
            0o600,
        ),
    ] {
        job(dir, words, script).text();
        assert_eq!(mode(&dir.join(result)), expected, "{words}");
    }
    assert_eq!(
        ["seen", "fast"].map(|it| mode(&dir.join(it))),
        [0o700, 0o4700]
    );

    // A folder's default ACL must not let in whom the input keeps out.
    shell(dir, "chmod 750 sample");
    job(dir, &format!("{REWRITE} -o shared/out"), "").text();
    let output = dir.join("shared/out");
    assert_eq!((mode(&output), attribute(&output, ACL)), (0o750, None));

    // With an ACL, the mode's group bits are not the group's.
    setxattr(&program, ACL, &acl(), XattrFlags::empty()).unwrap();
    job(dir, &format!("{REWRITE} -o listed"), "").text();
    assert_eq!(attribute(&dir.join("listed"), ACL), Some(acl()));
    job(dir, &format!("{REWRITE} -o shared/out"), "").text();
    assert_eq!(mode(&output), 0o700);
}

fn debug_information(dir: &Path) {
    fs::write(
        dir.join("a.c"),
        "int main(int n, char **p) { return n > 5 ? *p[5] : 0; }",
    )
    .unwrap();
    fs::write(dir.join("profile"), "v1\nf main\nc 0\n").unwrap();
    shell(
        dir,
        "gcc -O2 -g a.c -o full; objcopy --only-keep-debug full app.debug; strip full -o bare
         gcc -O2 -g -gsplit-dwarf a.c -o split; chmod 600 app.debug *.dwo",
    );
    job(dir, "rewrite split --profile profile -o out", "").text();
    let with_file = "rewrite bare --debug-file app.debug --profile profile -o";
    job(dir, &format!("{with_file} new"), "").text();
    assert_eq!(
        shell(dir, "stat -c %a new.debug $(find out?* -type f)"),
        "600\n600\n"
    );

    let before = tree(dir);
    let outcome = job(dir, &format!("{with_file} app"), "").outcome();
    outcome
        .assert_exit(2)
        .assert_stderr_has("would overwrite app.debug");
    assert_eq!(tree(dir), before);

    // A program that is replaced takes its debug file along.
    shell(dir, "mv bare app");
    job(
        dir,
        "rewrite app --debug-file app.debug --profile profile -o app",
        "",
    )
    .text();
    assert!(symbols(&dir.join("app.debug")).contains_key("main.__old"));
}

fn links(dir: &Path) {
    let program = sample(dir);
    shell(
        dir,
        "mkdir v2; ln -s v2/../v2/app next; ln -s next current; ln -s . here; ln -s loop loop",
    );
    job(dir, &format!("{REWRITE} -o current"), "").text();
    assert!(dir.join("current").is_symlink() && dir.join("next").is_symlink());
    assert_same_run(&program, &dir.join("v2/app"), &[]);

    symlink("/proc/self/fd/1", dir.join("printed")).unwrap();
    let before = tree(dir);
    for (words, script, message) in [
        (format!("{REWRITE} -o loop"), "", "Too many levels"),
        (format!("{REWRITE} -o printed"), "", "has been deleted"),
        (
            "optimize sample -o here/new --save-profile new".into(),
            "{}",
            "would overwrite",
        ),
    ] {
        let deleted = tempfile::tempfile_in(dir).unwrap();
        let outcome = job(dir, &words, script).stdout(deleted).outcome();
        outcome.assert_exit(2).assert_stderr_has(message);
    }
    assert!(before.keys().eq(tree(dir).keys()));
}

/// strace fails each rename in turn.
fn all_or_none(dir: &Path) {
    super::prefix(dir);
    job(
        dir,
        "optimize prefix --out-dir first --save-profile saved",
        "{}/bin/host libplugin.so",
    )
    .text();
    shell(dir, "mkdir -p out/bin; echo earlier > out/bin/host");
    let before = tree(&dir.join("out"));
    let failures = (1..20).take_while(|number| {
        let wrapper = format!("strace -o trace -e inject=rename:error=EIO:when={number}");
        let outcome = job_under(
            dir,
            &wrapper,
            "rewrite prefix --profile saved --out-dir out",
            "",
        )
        .outcome();
        assert_eq!(
            tree(&dir.join("out")) == before,
            !outcome.status.success(),
            "{outcome}"
        );
        !outcome.status.success()
    });
    assert_eq!(failures.count(), 4, "two files and two links");
    let trace = fs::read_to_string(dir.join("trace")).unwrap();
    assert!(trace.find("fsync(").unwrap() < trace.find("rename(").unwrap());
}

fn after_patchelf(dir: &Path) {
    let source =
        "int main(int count_of_words, char **p) { return count_of_words > 5 ? *p[5] : 0; }";
    fs::write(dir.join("a.c"), source).unwrap();
    fs::write(dir.join("profile"), "v1\nf main\nc 0\n").unwrap();
    shell(
        dir,
        "gcc -O2 -g a.c -o in; patchelf --add-needed libm.so.6 in; grep -qa count_of_words in",
    );
    job(
        dir,
        "rewrite in --profile profile --debug-info strip -o out",
        "",
    )
    .text();
    shell(dir, "./out; ! grep -qa count_of_words out");
}
