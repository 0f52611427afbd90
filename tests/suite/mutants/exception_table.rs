//! Reads an LSDA, for which no tool has a dump. It knows only the encodings that compilers use.

use std::ops::Range;

use super::listing::Listing;

const OMITTED: u8 = 0xff;

pub struct Site {
    pub code: Range<u64>,
    pub pad: Option<u64>,
    /// Each filter, with the type that it catches.
    pub actions: Vec<(i64, Option<(u64, bool)>)>,
}

struct Cursor<'a>(&'a Listing, u64);

impl Cursor<'_> {
    fn take<const N: usize>(&mut self) -> [u8; N] {
        let bytes = *self.0.bytes_from(self.1).first_chunk().unwrap();
        self.1 += N as u64;
        bytes
    }

    fn byte(&mut self) -> u8 {
        self.take::<1>()[0]
    }

    fn leb(&mut self, signed: bool) -> i64 {
        let (mut value, mut shift) = (0, 0);
        loop {
            let byte = self.byte();
            value |= i64::from(byte & 0x7f) << shift;
            shift += 7;
            if byte < 0x80 {
                let is_negative = signed && byte & 0x40 != 0;
                return value - (i64::from(is_negative) << shift);
            }
        }
    }

    /// An offset that counts from its own end.
    fn reference(&mut self) -> u64 {
        let offset = self.leb(false);
        self.1.wrapping_add_signed(offset)
    }

    fn value(&mut self, encoding: u8) -> u64 {
        let here = self.1;
        let value = match encoding & 0x0f {
            0x01 => self.leb(false),
            0x09 => self.leb(true),
            0x03 => u32::from_le_bytes(self.take()).into(),
            0x0b => i32::from_le_bytes(self.take()).into(),
            0x00 | 0x04 | 0x0c => i64::from_le_bytes(self.take()),
            _ => panic!("unknown encoding {encoding:#x} at {here:#x}"),
        };
        match encoding & 0x70 {
            _ if value == 0 => 0,
            0x00 => value as u64,
            0x10 => here.wrapping_add_signed(value),
            _ => panic!("unknown encoding {encoding:#x} at {here:#x}"),
        }
    }
}

pub fn read(listing: &Listing, address: u64, function: u64) -> Vec<Site> {
    let mut input = Cursor(listing, address);
    let pad_base = match input.byte() {
        OMITTED => function,
        encoding => {
            assert!(encoding < 0x80, "an indirect base at {address:#x}");
            input.value(encoding)
        }
    };
    let type_encoding = input.byte();
    let types = (type_encoding != OMITTED).then(|| input.reference());
    let encoding = input.byte();
    let actions = input.reference();
    let caught = |filter: i64| {
        assert!(filter >= 0, "an exception specification at {address:#x}");
        (filter > 0).then(|| {
            let size = if type_encoding & 7 == 3 { 4 } else { 8 };
            let target =
                Cursor(listing, types.unwrap() - filter as u64 * size).value(type_encoding);
            (target, target != 0 && type_encoding >= 0x80)
        })
    };

    let mut sites = Vec::new();
    while input.1 < actions {
        assert!(encoding < 0x80, "indirect call sites at {address:#x}");
        let start = function + input.value(encoding);
        let (length, pad) = (input.value(encoding), input.value(encoding));
        let mut site = Site {
            code: start..start + length,
            pad: (pad != 0).then(|| pad_base.wrapping_add(pad)),
            actions: Vec::new(),
        };
        let first = input.leb(false) as u64;
        let mut next = (first != 0 && pad != 0).then(|| actions + first - 1);
        while let Some(at) = next {
            let mut action = Cursor(listing, at);
            let filter = action.leb(true);
            site.actions.push((filter, caught(filter)));
            let (link, offset) = (action.1, action.leb(true));
            next = (offset != 0).then(|| link.wrapping_add_signed(offset));
        }
        sites.push(site);
    }
    sites
}
