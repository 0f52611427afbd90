//! Emission: from plans to addresses, and then to bytes.
//!
//! | Stage | Makes | Which lasts |
//! |---|---|---|
//! | `lower`, `relays`, `relax` | a [`FunctionCode`] of sized pieces | only as part of a [`CodeMap`] |
//! | `draft` | a [`Draft`] of the bytes, and a [`Footprint`] | until it is filled, or placed |
//! | `place` | [`Placed`]: the address of each part and table | for the build |
//! | `fill` | the new code and jump tables | for the build |

mod draft;
mod fill;
mod lower;
mod map;
mod pieces;
mod place;
mod relax;
mod relays;
mod windows;

pub(crate) use draft::Draft;
pub(crate) use fill::{BytesAt, Filled, Targets, distance, fill, write_field};
pub(crate) use map::{CodeMap, CodeMaps, Moved};
pub(crate) use pieces::{FunctionCode, Label, PartCode, Piece, PieceKind};
pub(crate) use place::{Footprint, Placed, PlacedFunction};

use crate::plan::FunctionPlan;
use crate::recover::Image;

/// A function's pieces, each with its final size.
pub(crate) fn size_up(image: &Image<'_>, plan: &FunctionPlan<'_>) -> FunctionCode {
    let mut code = lower::lower(plan);
    relays::add(image, plan, &mut code);
    relax::relax(image, plan, &mut code);
    code
}
