//! Records built to the kernel's ABI, since few machines can record branch stacks.

use super::*;

const BUILD_ID: [u8; 8] = [7; 8];
/// IP, TID, TIME, READ, CALLCHAIN, CPU, PERIOD, RAW, BRANCH_STACK and IDENTIFIER.
const SAMPLE_TYPE: u64 = 0b1_0000_1101_1011_0111;
const ANY_BRANCH: u64 = 1 << 3 | 1 << 17;
const EVENT_ID: u64 = 77;

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn record(kind: u64, misc: u64, body: &[u8]) -> Vec<u8> {
    let header = kind | misc << 32 | (body.len() as u64 + 8) << 48;
    [&words(&[header]), body].concat()
}

fn timed(kind: u64, misc: u64, body: &[u8], time: u64) -> Vec<u8> {
    record(
        kind,
        misc,
        &[body, &words(&[0, time, 0, EVENT_ID])].concat(),
    )
}

fn padded(text: &[u8], size: usize) -> Vec<u8> {
    [text, &vec![0; size - text.len()]].concat()
}

fn map(time: u64, pid: u64, start: u64, path: &str) -> Vec<u8> {
    let fields = words(&[pid, start, 0x1000, 0x1000, 0, 0, 0, 5]);
    timed(10, 2, &[fields, padded(path.as_bytes(), 32)].concat(), time)
}

/// `stack` is newest first, as the hardware gives it.
fn sample(time: u64, pid: u64, ip: u64, stack: &[(u64, u64)]) -> Vec<u8> {
    let mut body = vec![EVENT_ID, ip, pid, time, 0, 1];
    body.extend([2, 99, 10, 1, 20, 2]); // A group of two counters with a time and ids.
    body.extend([1, ip]); // The call chain.
    body.extend([4]); // Four bytes of raw data.
    body.extend([stack.len() as u64, 31]);
    body.extend(stack.iter().flat_map(|&(from, to)| [from, to, 0]));
    record(9, 2, &words(&body))
}

fn attribute(branch_type: u64) -> Vec<u8> {
    words(&[
        80 << 32,
        0,
        1,
        SAMPLE_TYPE,
        0b1101,
        1 << 18,
        0,
        0,
        0,
        branch_type,
    ])
}

fn file(records: &[Vec<u8>], branch_type: u64, build_id: &[u8]) -> Vec<u8> {
    let data = records.concat();
    let listed = [vec![0; 4], padded(build_id, 24), padded(b"/old/app", 12)].concat();
    let listed = record(0, 2, &listed);
    let size = data.len() as u64;
    [
        b"PERFILE2".to_vec(),
        words(&[104, 96, 112, 96, 208, size, 0, 0, 0b110, 0, 0, 0, EVENT_ID]),
        attribute(branch_type),
        words(&[104, 8]),
        data,
        words(&[0, 0, 240 + size, listed.len() as u64]),
        listed,
    ]
    .concat()
}

fn read_as(path: &str, bytes: &[u8]) -> Result<Recording> {
    let target = Target {
        path: Path::new(path),
        origins: None,
        build_id: Some(&BUILD_ID),
        segments: vec![(FileOffset(0x1200), Span::sized(Addr(0x2200), 0x800))],
    };
    read(bytes, &[], "perf.data", &target)
}

fn with_stack() -> Vec<Vec<u8>> {
    let stack = [(0x5340, 0x9000), (0x5310, 0x5330), (0x9100, 0x5300)];
    vec![map(1, 4, 0x5000, "/old/app"), sample(2, 4, 0x5300, &stack)]
}

#[test]
fn branch_stacks_give_branches_and_runs() {
    let recording = read_as("/renamed", &file(&with_stack(), ANY_BRANCH, &BUILD_ID)).unwrap();
    let branches = [
        ((None, Addr(0x2300)), 1),
        ((Some(Addr(0x2310)), Addr(0x2330)), 1),
    ];
    let run = |came_from: Option<u64>, first, last, went_to: Option<u64>| Run {
        came_from: came_from.map(Addr),
        first: Addr(first),
        last: Addr(last),
        went_to: went_to.map(Addr),
    };
    let runs = [
        (run(None, 0x2300, 0x2310, Some(0x2330)), 1),
        (run(Some(0x2310), 0x2330, 0x2340, None), 1),
    ];
    assert_eq!(recording.branches, FxHashMap::from_iter(branches));
    assert_eq!(recording.runs, FxHashMap::from_iter(runs));
}

#[test]
fn a_stack_of_calls_only_is_a_plain_sample() {
    let recording = read_as("/app", &file(&with_stack(), 1 << 4, &BUILD_ID)).unwrap();
    assert!(recording.branches.is_empty() && recording.runs.is_empty());
    assert_eq!(recording.samples[&Addr(0x2300)], 1);
}

#[test]
fn stacks_from_a_trace_count_and_speculated_branches_do_not() {
    let expected = read_as("/app", &file(&with_stack(), ANY_BRANCH, &BUILD_ID)).unwrap();
    let injected = read_as("/app", &file(&with_stack(), 1 << 17, &BUILD_ID)).unwrap();
    assert_eq!(injected.runs, expected.runs);

    let stack = [
        (0x5340, 0x9000),
        (0x5334, 0x5300),
        (0x5310, 0x5330),
        (0x9100, 0x5300),
    ];
    let mut speculated = sample(2, 4, 0x5300, &stack);
    let second_flags = speculated.len() - 2 * 24 - 8;
    speculated[second_flags + 3] = 1;
    let records = [map(1, 4, 0x5000, "/old/app"), speculated];
    let actual = read_as("/app", &file(&records, ANY_BRANCH, &BUILD_ID)).unwrap();
    assert_eq!(
        (actual.runs, actual.branches),
        (expected.runs, expected.branches)
    );
}

#[test]
fn compressed_records_continue_one_stream_that_never_ends() {
    let block = |bytes: &[u8]| [&((bytes.len() as u32) << 3).to_le_bytes()[..3], bytes].concat();
    let records = with_stack().concat();
    let frame_header = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 0x48];
    let cut_block = block(&[9; 40])[..20].to_vec();
    let stream = [
        frame_header,
        block(&records[..150]),
        block(&records[150..]),
        cut_block,
    ]
    .concat();
    let (first, second) = stream.split_at(100);
    let sized = [words(&[second.len() as u64]), padded(second, 512)].concat();
    let packed = [record(81, 0, first), record(83, 0, &sized)];
    let recording = read_as("/app", &file(&packed, ANY_BRANCH, &BUILD_ID)).unwrap();
    assert_eq!(recording.runs.len(), 2);
}

#[test]
fn mappings_follow_time_forks_and_execs() {
    let records = [
        sample(3, 4, 0x5201, &[]),
        map(1, 4, 0x5000, "/old/app"),
        timed(7, 0, &words(&[6 | 4 << 32, 6 | 4 << 32, 4]), 4),
        sample(5, 6, 0x5202, &[]),
        timed(3, 1 << 13, &words(&[6, 0]), 6),
        sample(7, 6, 0x5203, &[]),
        map(8, 6, 0x8000, "/old/app"),
        sample(9, 6, 0x8204, &[]),
        map(10, 4, 0x4400, "/lib/other.so"),
        sample(11, 4, 0x5205, &[]),
        sample(12, 4, 0x5406, &[]),
        sample(13, 5, 0x5207, &[]),
    ];
    let recording = read_as("/app", &file(&records, ANY_BRANCH, &BUILD_ID)).unwrap();
    let expected = [0x2201, 0x2202, 0x2204, 0x2406].map(|address| (Addr(address), 1));
    assert_eq!(recording.samples, FxHashMap::from_iter(expected));
}

#[test]
fn a_piped_file_is_matched_by_name() {
    let header = [
        b"PERFILE2".to_vec(),
        words(&[16]),
        record(64, 0, &attribute(ANY_BRANCH)),
    ];
    let recording = read_as("/app", &[header.concat(), with_stack().concat()].concat()).unwrap();
    assert_eq!(recording.runs.len(), 2);
    assert!(recording.warnings[0].contains("by name alone"));
}

#[test]
fn useless_files_are_refused_with_their_cause() {
    let other_build = file(&with_stack(), ANY_BRANCH, &[9; 20]);
    for (path, bytes, cause) in [
        ("/app", other_build.clone(), "another build"),
        ("/tool", other_build, "never ran /tool (it ran [\"app\"])"),
        ("/app", file(&with_stack()[..1], 0, &BUILD_ID), "no samples"),
        ("/app", file(&[], 0, &BUILD_ID), "may have been killed"),
        (
            "/app",
            file(&[record(81, 0, &[7; 16])], 0, &BUILD_ID),
            "damaged",
        ),
        (
            "/app",
            file(
                &[
                    map(1, 4, 0x5000, "/old/app"),
                    record(71, 0, &words(&[8])),
                    words(&[0]),
                ],
                0,
                &BUILD_ID,
            ),
            "perf inject",
        ),
    ] {
        let message = read_as(path, &bytes).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn damage_is_an_error_or_loses_samples() {
    let whole = file(&with_stack(), ANY_BRANCH, &BUILD_ID);
    for at in 0..whole.len() {
        assert!(read_as("/app", &whole[..at]).is_err());
        for byte in [0, 0x7f, 0xff] {
            let mut bytes = whole.clone();
            bytes[at] = byte;
            assert!(read_as("/app", &bytes).map_or(0, |read| read.samples.len()) <= 1);
        }
    }
}
