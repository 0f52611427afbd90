//! Inputs made to fit a program, whatever is left of it.

use std::fmt::Write;

use crate::recover::Program;

/// A profile that reverses and splits every function, and clones a block of it.
pub(super) fn moving_everything(program: &Program<'_>) -> String {
    let mut text = "v1\n@bypass.1 plt\n@align.1 cache-lines\n".to_owned();
    for function in program.function_indices() {
        let name = program.name(function);
        let is_plain =
            !name.is_empty() && name.bytes().all(|it| it.is_ascii_graphic() && it != b'#');
        if !is_plain || text.contains(&format!("\nf {name}\n")) {
            continue;
        }
        let Ok(graph) = program.graph(function) else {
            continue;
        };
        let entry = &graph.blocks[0];
        writeln!(text, "f {name}").unwrap();
        if let Some(&next) = entry.successors.first() {
            writeln!(text, "p {} {}", entry.id, graph.blocks[next].id).unwrap();
        }
        write!(text, "c {}", entry.id).unwrap();
        for block in graph.blocks[1..].iter().rev().step_by(2) {
            write!(text, " {}", block.id).unwrap();
        }
        text.push('\n');
    }
    text
}

/// A `perf.data` with branch stacks, which few machines can record: one for each jump in `subject`.
pub(super) fn branch_stacks(program: &Program<'_>) -> Vec<u8> {
    let record = |kind: u64, body: &[u64]| [&[kind | (body.len() as u64 + 1) << 51], body].concat();
    let (ip_tid_and_stack, any_branch, pid) = (0x803, 8, 1);
    let name = u64::from_le_bytes(*b"subject\0");
    let mut words = vec![u64::from_le_bytes(*b"PERFILE2"), 16];
    words.extend(record(
        64,
        &[80 << 32, 0, 1, ip_tid_and_stack, 0, 0, 0, 0, 0, any_branch],
    ));
    for load in program.image.file.loads() {
        words.extend(record(
            1,
            &[pid, load.address.0, load.file_size, load.offset.0, name],
        ));
    }
    for graph in program.function_indices().flat_map(|it| program.graph(it)) {
        for block in &graph.blocks {
            if let Some((branch, &next)) = block.branches.first().zip(block.successors.first()) {
                let (start, to) = (block.span.start.0, graph.blocks[next].span.start.0);
                words.extend(record(
                    9,
                    &[to, pid, 2, branch.span.start.0, to, 0, 0, start, 0],
                ));
            }
        }
    }
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}
