//! What restitch adds to the format, on `@` lines, which LLVM skips.
//!
//! A line is `@KIND.VERSION FIELD...`. Each kind has its own version, so one can change without
//! making the others unreadable. To add a kind, give `Profile` or `FunctionProfile` a field, add a
//! row to one of the two tables, and add a line to `testdata/profiles/every-line.profile`.

use super::cursor::Cursor;
use super::line::{Line, Result};
use super::packed;
use super::{FunctionProfile, HashedBlock, Profile};

/// A kind of `@` line that describes a `T`.
pub(super) struct Kind<T> {
    /// The first field of the line.
    pub(super) tag: &'static str,
    /// Takes the text after the tag.
    pub(super) read: for<'a> fn(&mut T, &Line<'a>, &'a str) -> Result<()>,
    /// Gives the text after the tag, for each line to be written.
    pub(super) write: fn(&T) -> Vec<String>,
}

pub(super) const BLOCKS_TAGS: [&str; 2] = ["@blocks.1", "@blocks.2"];

/// Kinds that describe the whole profile.
pub(super) const FILE_KINDS: &[Kind<Profile>] = &[
    Kind {
        tag: "@build-id.1",
        read: read_build_id,
        write: |profile| profile.build_id.iter().cloned().collect(),
    },
    Kind {
        tag: "@code.1",
        read: |profile, line, text| {
            let [hash] = line.fields(text, "a hash in hexadecimal")?;
            profile.code_hash = Some(line.hash(hash)?);
            Ok(())
        },
        write: |profile| Vec::from_iter(profile.code_hash.map(|it| format!("{it:x}"))),
    },
    Kind {
        tag: "@bypass.1",
        read: read_bypass,
        write: |profile| Vec::from_iter(profile.requests.bypasses_plt.then(|| "plt".into())),
    },
    Kind {
        tag: "@cold.1",
        read: |profile, line, text| {
            match line.fields(text, "`stays`")? {
                ["stays"] => profile.requests.cold_stays = true,
                [other] => return Err(line.expected(other, "`stays`")),
            }
            Ok(())
        },
        write: |profile| Vec::from_iter(profile.requests.cold_stays.then(|| "stays".into())),
    },
    Kind {
        tag: "@frames.1",
        read: |profile, line, text| {
            match line.fields(text, "`deferred`")? {
                ["deferred"] => profile.requests.inlines_frames = true,
                [other] => return Err(line.expected(other, "`deferred`")),
            }
            Ok(())
        },
        write: |profile| Vec::from_iter(profile.requests.inlines_frames.then(|| "deferred".into())),
    },
    Kind {
        tag: "@align.1",
        read: read_align,
        write: write_align,
    },
];

/// Kinds that describe the function above them.
pub(super) const FUNCTION_KINDS: &[Kind<FunctionProfile>] = &[
    Kind {
        tag: "@address.1",
        read: |function, line, text| {
            let [address] = line.fields(text, "an address in hexadecimal")?;
            function.address = Some(line.hash(address)?);
            Ok(())
        },
        write: |function| Vec::from_iter(function.address.map(|it| format!("{it:x}"))),
    },
    Kind {
        tag: "@keep.1",
        read: |function, line, text| {
            match line.fields(text, "`place`")? {
                ["place"] => function.stays = true,
                [other] => return Err(line.expected(other, "`place`")),
            }
            Ok(())
        },
        write: |function| Vec::from_iter(function.stays.then(|| "place".into())),
    },
    Kind {
        tag: "@call.1",
        read: read_call,
        write: write_calls,
    },
    Kind {
        tag: "@inline.1",
        read: read_inline,
        write: |function| {
            function
                .inlined_calls
                .iter()
                .map(|(block, callee)| format!("{block} {callee}"))
                .collect()
        },
    },
    Kind {
        tag: BLOCKS_TAGS[0],
        read: read_spelt_blocks,
        write: |_| Vec::new(),
    },
    Kind {
        tag: BLOCKS_TAGS[1],
        read: read_packed_blocks,
        write: write_blocks,
    },
];

fn read_build_id<'a>(profile: &mut Profile, line: &Line<'a>, text: &'a str) -> Result<()> {
    const WHAT: &str = "a build id in hexadecimal";
    let [id] = line.fields(text, WHAT)?;
    if !id.chars().all(|c| c.is_ascii_hexdigit()) {
        return Err(line.expected(id, WHAT));
    }
    profile.build_id = Some(id.to_ascii_lowercase());
    Ok(())
}

fn read_call<'a>(function: &mut FunctionProfile, line: &Line<'a>, text: &'a str) -> Result<()> {
    let [block, callee, count] = line.fields(text, "a block id, a callee and a count")?;
    let site = (line.block_id(block)?, callee.to_owned());
    function.call_counts.insert(site, line.count(count)?);
    Ok(())
}

fn write_calls(function: &FunctionProfile) -> Vec<String> {
    let calls = function.call_counts.iter();
    calls
        .map(|((block, callee), count)| format!("{block} {callee} {count}"))
        .collect()
}

fn read_bypass<'a>(profile: &mut Profile, line: &Line<'a>, text: &'a str) -> Result<()> {
    const WHAT: &str = "`plt`";
    let [what] = line.fields(text, WHAT)?;
    if what != "plt" {
        return Err(line.expected(what, WHAT));
    }
    profile.requests.bypasses_plt = true;
    Ok(())
}

fn read_align<'a>(profile: &mut Profile, line: &Line<'a>, text: &'a str) -> Result<()> {
    const WHAT: &str = "`cache-lines`, `branches` or `huge-pages`";
    match line.fields(text, WHAT)? {
        ["cache-lines"] => profile.requests.cache_lines = true,
        ["branches"] => profile.requests.branches = true,
        ["huge-pages"] => profile.requests.huge_pages = true,
        [other] => return Err(line.expected(other, WHAT)),
    }
    Ok(())
}

fn write_align(profile: &Profile) -> Vec<String> {
    let lines = profile.requests.cache_lines.then_some("cache-lines");
    let pages = profile.requests.huge_pages.then_some("huge-pages");
    let branches = profile.requests.branches.then_some("branches");
    [lines, branches, pages]
        .into_iter()
        .flatten()
        .map(String::from)
        .collect()
}

fn read_inline<'a>(function: &mut FunctionProfile, line: &Line<'a>, text: &'a str) -> Result<()> {
    let [block, callee] = line.fields(text, "a block id and a callee")?;
    function
        .inlined_calls
        .insert((line.block_id(block)?, callee.to_owned()));
    Ok(())
}

fn read_spelt_blocks<'a>(
    function: &mut FunctionProfile,
    line: &Line<'a>,
    text: &'a str,
) -> Result<()> {
    const WHAT: &str = "ID:HASH and any successors, such as 0:9f3c,1,4";
    /// Few fields are shorter.
    const FIELD_SIZE: usize = 24;
    function.blocks.reserve(text.len() / FIELD_SIZE);
    let mut fields = Cursor::new(text);
    while fields.next_field() {
        let (id, hash) = match fields.plain_pair(16) {
            Some(pair) => pair,
            None => {
                let [id, hash] = line.parts(fields.part(), b':', WHAT)?;
                (line.block_id(id)?, line.hash(hash)?)
            }
        };
        let mut successors = smallvec::SmallVec::new();
        while fields.skip(b',') {
            let id = fields.plain_id();
            successors.push(id.map_or_else(|| line.block_id(fields.part()), Ok)?);
        }
        function.blocks.push(HashedBlock {
            id,
            hash,
            successors,
        });
    }
    Ok(())
}

fn read_packed_blocks<'a>(
    function: &mut FunctionProfile,
    line: &Line<'a>,
    text: &'a str,
) -> Result<()> {
    const WHAT: &str =
        "packed blocks, as restitch wrote them; without this line the entry still applies";
    let [digits] = line.fields(text, WHAT)?;
    let blocks = packed::unpack(digits).ok_or_else(|| line.expected(digits, WHAT))?;
    function.blocks.extend(blocks);
    Ok(())
}

fn write_blocks(function: &FunctionProfile) -> Vec<String> {
    Vec::from_iter((!function.blocks.is_empty()).then(|| packed::pack(&function.blocks)))
}
