use super::*;

const EVERY_LINE: &str = include_str!("../../../testdata/profiles/every-line.profile");

fn parse(text: &str) -> Profile {
    Profile::parse(text.as_bytes(), "t.profile").unwrap()
}

fn id(block: u32, copy: u32) -> CopyId {
    let block = BlockId(block);
    CopyId { block, copy }
}

#[test]
fn fixture_is_written_back_unchanged() {
    let profile = parse(EVERY_LINE);
    assert_eq!(profile.warnings(), [""; 0]);
    assert_eq!(profile.to_string(), EVERY_LINE);
}

#[test]
fn spelt_blocks_mean_the_same_as_packed_ones() {
    let spelt = parse(include_str!("../../../testdata/profiles/blocks-1.profile"));
    assert_eq!(spelt.warnings(), [""; 0]);
    assert_eq!(spelt.functions[0].blocks[0].hash, 0x9f3c_51d2_e07a_0000);
    assert_eq!(
        spelt.functions[0].blocks,
        parse(EVERY_LINE).functions[0].blocks
    );
}

#[test]
fn entries_are_written_by_name_and_read_in_the_order_of_placement() {
    let names =
        |text: &str| String::from_iter(parse(text).functions.iter().map(|it| &*it.names[0]));
    let [a, b, c] =
        [("a", 3), ("b", 1), ("c", 2)].map(|(f, at)| format!("f {f}\n@address.1 {at}\n"));
    let written = parse(&format!("v1\n{c}{a}{b}")).to_string();
    assert_eq!(written, format!("v1\n@order.1 2 3 1\n{a}{b}{c}"));
    assert_eq!(names(&written), "cab");
    assert_eq!(names(&written.replace(&a, "f new\n")), "cbnew");
    assert_eq!(parse("v1\nf b\nf a\n").to_string(), "v1\nf b\nf a\n");
}

#[test]
fn queries_answer_by_name_alias_and_unit() {
    let profile = parse(EVERY_LINE);
    for name in ["fill", "fill_alias"] {
        assert_eq!(profile.clusters(name).unwrap()[0][1], id(3, 1));
        assert_eq!(profile.clone_paths(name).unwrap()[1], [4, 2].map(BlockId));
        assert_eq!(profile.edge_count(name, id(1, 0), id(3, 1)), Some(80));
        assert_eq!(profile.edge_count(name, id(1, 0), id(3, 0)), None);
        assert_eq!(profile.block_count(name, id(5, 0)), Some(0));
        assert_eq!(profile.block_count(name, id(2, 0)), None);
        assert_eq!(profile.block_count_or_zero(name, id(0, 0)), 90);
    }
    assert_eq!(profile.clusters("other"), None);
    assert_eq!(profile.edge_count_or_zero("other", id(0, 0), id(1, 0)), 0);
    let net = profile.for_unit(".//./lib/net.c");
    assert_eq!(net.clusters("fill").unwrap(), [[id(0, 0), id(1, 0)]]);
}

#[test]
fn an_alias_wins_over_a_first_name() {
    for text in ["v1\nf x w\nc 1\nf w\nc 2", "v1\nf w\nc 2\nf x w\nc 1"] {
        assert_eq!(parse(text).clusters("w").unwrap(), [[id(1, 0)]]);
    }
}

#[test]
fn saved_and_typed_forms_mean_the_same() {
    let utf16 = format!("\u{feff}{EVERY_LINE}");
    let forms = [
        EVERY_LINE.replace('\n', "\r\n").into_bytes(),
        EVERY_LINE.replace('\n', "\r").into_bytes(),
        EVERY_LINE.replace(' ', " \t ").into_bytes(),
        EVERY_LINE
            .replace('\n', " # why\n\n  # so\n\t")
            .into_bytes(),
        EVERY_LINE.replace("\nc ", "\nc").into_bytes(),
        EVERY_LINE.replace("m ", "m ./").into_bytes(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        utf16.into_bytes(),
    ];
    for form in forms {
        let profile = Profile::parse(&form, "t.profile").unwrap();
        assert_eq!(profile.to_string(), EVERY_LINE);
        assert_eq!(profile.warnings(), [""; 0]);
    }
}

#[test]
fn version_0() {
    let profile = parse("!a/b M=./x.c\n!!0 4\n!!2\n!c\n!\nignored");
    assert_eq!(profile.to_string(), "v1\nm x.c\nf a b\nc 0 4\nc 2\nf c\n");
    assert!(profile.warnings[0].starts_with("t.profile:5: a lone `!`"));
}

#[test]
fn nothing_is_ignored_silently() {
    for (text, warning) in [
        ("f a\nc 0", ":1: the first line should be `v1`"),
        ("@build-id.1 0\nv1", ":2: an `@` line is above"),
        ("v1\nf a\nu 1F2e", ":3: a `u` line"),
        ("v1\n@call.2 x", ":2: `@call.2` lines are unknown"),
        ("v1\nc 0\nf a\nc 0", ":2: a line above the first"),
        ("v1\nm a.c\nm b.c\nf a", ":2: an `m` line"),
    ] {
        let warnings = parse(text).warnings;
        assert!(
            warnings.len() == 1 && warnings[0].contains(warning),
            "{text}: {warnings:?}"
        );
    }
}

#[test]
fn wrong_lines_are_named() {
    for (text, expected) in [
        ("v2", "`v1`"),
        ("\u{7f}ELF", "a sections profile"),
        ("v1\nv1", "only once"),
        ("v1\nx 1", "starts with m, f"),
        ("v1\né", "starts with m, f"),
        ("v1\nm a b", "one file name"),
        ("v1\nf", "name"),
        ("v1\nf#a", "a space before its `#`"),
        ("v1\nm ./#a", "a space before its `#`"),
        ("!a/#b", "a space before its `#`"),
        ("v1\nf a\nf a b", "at line 2"),
        ("v1\nf a\nc", "at least one"),
        ("v1\nf a\nc 1.", "a block id"),
        ("v1\nf a\nc 1.2.3", "a block id"),
        ("v1\nf a\nc +1", "a block id"),
        ("v1\nf a\nc 4294967298", "32 bits"),
        ("v1\nf a\nc 2\nc 2.0", "already in a cluster"),
        ("v1\nf a\np 1 1.1", "plain block id"),
        ("v1\nf a\np 1 2 3 2", "twice"),
        ("v1\nf a\ng 0", "block:count"),
        ("v1\nf a\ng 0:9, 1:9", "no spaces"),
        ("v1\nf a\ng 0:18446744073709551616", "too large"),
        ("v1\nf a\ng 4294967296:1", "32 bits"),
        ("v1\nf a\ng 0:1f", "decimal digits"),
        ("v1\nf a\n@blocks.1 0:1,", "plain block id"),
        ("v1\nf a\n@blocks.1 0:1,2:3", "plain block id"),
        ("v1\nf a\n@blocks.2 DAxy", "packed blocks"),
        ("v1\nf a\n@blocks.2 IA", "packed blocks"),
        ("v1\nf a\n@blocks.2 BAA", "packed blocks"),
        ("v1\n@order.1 10 main", "hexadecimal"),
        ("v1\nf a\n@blocks.1 0,1", "ID:HASH"),
        ("v1\nf a\n@blocks.1 0:10000000000000000", "too large"),
        ("v1\nf a\nh 0:0x1", "no 0x"),
        ("v1\nf a\nt", "block,call"),
        ("v1\nf a\ni 2,0 g,3", "function,block,call"),
        ("v1\nf a\n@call.1 0 b", "a count"),
        ("!a M=", "`M=`"),
        ("!a\n!!1.1", "plain block id"),
        ("!a\nc 0", "version 0"),
    ] {
        let error = Profile::parse(text.as_bytes(), "t.profile").unwrap_err();
        let (shown, line) = (error.to_string(), text.lines().count());
        assert_eq!(error.line(), line);
        assert!(shown.starts_with(&format!("t.profile:{line}: ")), "{shown}");
        assert!(shown.contains(expected), "{shown}");
    }
}

#[test]
fn errors_stay_short_and_inert() {
    let text = format!("v1\nf a\ng {0}\u{1b}[2J\u{9b} {0}", "1:1 ".repeat(9999));
    let error = Profile::parse(text.as_bytes(), "\u{7}").unwrap_err();
    let shown = error.to_string();
    assert!(shown.len() < 500 && shown.contains("[2J"), "{shown}");
    assert!(!shown.contains(|c: char| c.is_control() && c != '\n'));
}

#[test]
fn symbol_order() {
    let order = parse_symbol_order(b"\xef\xbb\xbfa\r\n# why\n\n  b.cold \n", "o");
    assert_eq!(order.unwrap(), ["a", "b.cold"]);
    assert_eq!(parse_symbol_order(b"a\nb c", "o").unwrap_err().line(), 2);
    let empty = parse_symbol_order(b"# none\n", "o").unwrap_err();
    assert!(empty.to_string().contains("names no symbol"), "{empty}");
}

#[test]
fn random_profiles_round_trip() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut ids: Vec<_> = (0..rng.u32(1..30)).map(|n| id(n, rng.u32(..3))).collect();
        rng.shuffle(&mut ids);
        let mut function = FunctionProfile {
            names: (0..rng.u32(1..4)).map(|n| format!("f#{n}")).collect(),
            unit: rng.bool().then(|| "dir/a.c".to_owned()),
            clusters: ids.chunks(rng.usize(1..9)).map(<[_]>::to_vec).collect(),
            ..FunctionProfile::default()
        };
        let (mut blocks, mut edges) = (Vec::new(), Vec::new());
        for pair in ids.windows(2).filter(|pair| pair[0] < pair[1]) {
            let (from, to) = (pair[0], pair[1]);
            function.paths.push(vec![from.block, to.block]);
            blocks.push((from, rng.u64(..) >> rng.u32(..64)));
            edges.push(((from, to), rng.u64(..) >> rng.u32(..64)));
            let fresh = rng.u64(..);
            function.blocks.push(HashedBlock {
                id: BlockId(rng.u32(..) >> rng.u32(..32)),
                hash: rng
                    .choice([0, 7, 7 << 20, 9 << 48 | 7 << 20, fresh])
                    .unwrap(),
                successors: Default::default(),
            });
            function.hashes.insert(to.block, rng.u64(..));
        }
        let known = Vec::from_iter(function.blocks.iter().map(|block| block.id));
        for block in &mut function.blocks {
            block.successors = (0..rng.u32(..5))
                .map(|_| known[rng.usize(..known.len())])
                .collect();
        }
        function.block_counts = Counts::from_iter(blocks);
        function.edge_counts = Counts::from_iter(edges);
        let profile = Profile {
            functions: vec![function.clone()],
            ..Profile::default()
        };
        let mut written = Vec::new();
        profile.write_to(&mut written).unwrap();
        assert_eq!(written, profile.to_string().as_bytes());
        let read = parse(&profile.to_string()).functions;
        function.line = 2 + usize::from(function.unit.is_some());
        assert_eq!(read, [function]);
    }
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 1000, ..crate::base::seeded_cases() })]

    #[test]
    fn damaged_profiles_are_refused_or_read_stably(at in 0..EVERY_LINE.len(), byte: u8) {
        let mut bytes = EVERY_LINE.as_bytes().to_vec();
        bytes[at] = byte;
        match Profile::parse(&bytes, "t.profile") {
            Ok(read) => assert_eq!(parse(&read.to_string()).to_string(), read.to_string()),
            Err(error) => assert!(error.to_string().starts_with("t.profile:")),
        }
    }
}

#[test]
fn hashes_are_passed_over_only_for_the_build_that_was_measured() {
    let has_hashes = |ending: &str, build_id| {
        let text = format!("v1\n@build-id.1 ab\nf a\n@blocks.1 0:1\n{ending}");
        let profile = Profile::parse_for(text.as_bytes(), "p", build_id).unwrap();
        !profile.functions[0].blocks.is_empty()
    };
    assert!(!has_hashes("", Some("ab")));
    assert!(has_hashes("", Some("cd")));
    assert!(has_hashes("", None));
    assert!(has_hashes("@build-id.1 cd", Some("ab")));
}
