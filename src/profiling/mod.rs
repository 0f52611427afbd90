//! From a recording to a sections profile: counts, the layout that they call for, and the
//! matching of a profile to a later build.

pub mod layout;
pub mod measure;
pub mod stale;
