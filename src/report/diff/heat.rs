//! A binary's code as a run of equal cells, each with how much of it is fetched.

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::base::ids::{Addr, Span};
use crate::report::compare::{Comparison, Status, Totals};

const MOST_CELLS: u64 = 4096;
const SMALLEST_CELL: u64 = 8;
/// Code sections further apart than this are drawn without the space between them.
const LARGEST_GAP: u64 = 4096;

#[derive(Serialize)]
pub(super) struct HeatMap {
    cell_bytes: u64,
    /// The address and first cell of each stretch of code.
    stretches: Vec<(Addr, usize)>,
    /// Bytes fetched or, without a profile, bytes that belong to functions that differ.
    heat: Vec<u64>,
    /// The place in the comparison of the function that gives each cell most heat, or -1.
    owners: Vec<i64>,
    /// 1 for a cell that is mostly old bodies.
    old: Vec<u8>,
}

/// Both have the same scale.
pub(super) fn heat_maps(comparison: &Comparison) -> [HeatMap; 2] {
    let totals = [&comparison.a, &comparison.b];
    let stretches = totals.map(stretches);
    let sizes = stretches
        .iter()
        .map(|all| all.iter().map(|it| it.size()).sum());
    let largest: u64 = sizes.max().unwrap_or(0);
    let cell_bytes = (largest.div_ceil(MOST_CELLS).next_power_of_two()).max(SMALLEST_CELL);
    [0, 1].map(|side| {
        let mut map = HeatMap::empty(&stretches[side], cell_bytes);
        let mut greatest = vec![0; map.heat.len()];
        for (place, function) in comparison.functions.iter().enumerate() {
            let Some(placed) = function.sides()[side] else {
                continue;
            };
            let mut spans: Vec<(Span, u64)> = Vec::new();
            if totals[side].metrics.is_some() {
                let blocks = placed.blocks.iter();
                spans.extend(blocks.filter_map(|it| Some((it.span(), it.count?))));
            } else if function.status != Status::Same {
                let parts = placed.parts.iter();
                spans.extend(parts.map(|it| (Span::sized(it.address, it.size), 1)));
            }
            let mut own = FxHashMap::<usize, u64>::default();
            for (span, count) in spans {
                for (cell, bytes) in map.cells(span) {
                    let heat = own.entry(cell).or_default();
                    *heat = heat.saturating_add(count.saturating_mul(bytes));
                }
            }
            for (cell, heat) in own {
                map.heat[cell] = map.heat[cell].saturating_add(heat);
                if heat > greatest[cell] {
                    (greatest[cell], map.owners[cell]) = (heat, place as i64);
                }
            }
        }
        let mut old_bytes = vec![0; map.heat.len()];
        for (cell, bytes) in totals[side].old_bodies.iter().flat_map(|&it| map.cells(it)) {
            old_bytes[cell] += bytes;
        }
        map.old = old_bytes
            .iter()
            .map(|bytes| u8::from(bytes * 2 > cell_bytes))
            .collect();
        map
    })
}

fn stretches(totals: &Totals) -> Vec<Span> {
    let mut stretches: Vec<Span> = Vec::new();
    for &section in totals.code_sections.iter().filter(|it| !it.is_empty()) {
        match stretches.last_mut() {
            Some(last) if section.start <= last.end + LARGEST_GAP => {
                last.end = last.end.max(section.end);
            }
            _ => stretches.push(section),
        }
    }
    stretches
}

impl HeatMap {
    fn empty(spans: &[Span], cell_bytes: u64) -> Self {
        let (mut stretches, mut cells) = (Vec::new(), 0);
        for span in spans {
            stretches.push((span.start, cells));
            cells += span.size().div_ceil(cell_bytes) as usize;
        }
        Self {
            cell_bytes,
            stretches,
            heat: vec![0; cells],
            owners: vec![-1; cells],
            old: Vec::new(),
        }
    }

    /// The cells that `span` touches, each with the number of its bytes there.
    fn cells(&self, span: Span) -> impl Iterator<Item = (usize, u64)> + use<> {
        let after = self.stretches.partition_point(|it| it.0 <= span.start);
        let (base, first) = *self.stretches[..after]
            .last()
            .unwrap_or(&(span.start, self.heat.len()));
        let (start, end, size, all) = (
            span.start - base,
            span.end - base,
            self.cell_bytes,
            self.heat.len(),
        );
        (start / size..end.div_ceil(size))
            .map(move |cell| {
                let bytes = end.min((cell + 1) * size) - start.max(cell * size);
                (first + cell as usize, bytes)
            })
            .take_while(move |&(cell, _)| cell < all)
    }
}
