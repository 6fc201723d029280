//! The deterministic subset of CBOR (RFC 8949, 4.2.1) that signed records use: unsigned integers, bytes, text, arrays,
//! booleans and null. Each value has one encoding, and every other is refused.
//!
//! The primitives are never inlined: every field of every record calls one, and the agent's size matters.

use super::Error;

pub const MAX_RECORD: usize = 262_144;
/// The root is at depth 0.
pub const MAX_DEPTH: usize = 16;
pub const MAX_ITEMS: u64 = 4096;
pub const MAX_TEXT: u64 = 1024;

const UNSIGNED: u8 = 0;
const BYTES: u8 = 2;
const TEXT: u8 = 3;
const ARRAY: u8 = 4;
const FALSE: u8 = 0xf4;
const TRUE: u8 = 0xf5;
const NULL: u8 = 0xf6;

/// A value with a canonical encoding.
pub trait Field<'a>: Sized {
    /// How many items of the enclosing array it takes.
    const ITEMS: u64 = 1;

    fn read(reader: &mut Reader<'a>) -> Result<Self, Error>;
    fn write(&self, writer: &mut Writer);

    /// Reads a value that fills `bytes` exactly.
    fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        validate(bytes)?;
        Self::read(&mut Reader(bytes))
    }

    fn encode<'b>(&self, buffer: &'b mut [u8]) -> Result<&'b [u8], Error> {
        let mut writer = Writer::new(buffer);
        self.write(&mut writer);
        writer.finish()
    }
}

/// Checks that `bytes` are one canonical item within every limit.
pub fn validate(bytes: &[u8]) -> Result<(), Error> {
    let mut reader = Reader(bytes);
    require(bytes.len() <= MAX_RECORD)?;
    reader.item()?;
    require(reader.0.is_empty())
}

pub(super) fn require(well_formed: bool) -> Result<(), Error> {
    if well_formed { Ok(()) } else { Err(Error::Malformed) }
}

/// The bytes not yet read.
#[derive(Clone, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    /// Reads the head of an array and returns its length.
    pub fn array(&mut self) -> Result<u64, Error> {
        self.head(ARRAY, MAX_ITEMS)
    }

    /// Passes over one item of any type and returns its bytes.
    pub fn item(&mut self) -> Result<&'a [u8], Error> {
        let start = self.0;
        let mut unread = [0u16; MAX_DEPTH + 1];
        let mut depth = 0;
        unread[0] = 1;
        loop {
            while unread[depth] == 0 {
                if depth == 0 {
                    return Ok(&start[..start.len() - self.0.len()]);
                }
                depth -= 1;
            }
            unread[depth] -= 1;
            let first = *self.0.first().ok_or(Error::Malformed)?;
            match first >> 5 {
                UNSIGNED => _ = u64::read(self)?,
                BYTES => _ = <&[u8]>::read(self)?,
                TEXT => _ = <&str>::read(self)?,
                ARRAY => {
                    let items = self.array()? as u16;
                    if items > 0 {
                        depth += 1;
                        *unread.get_mut(depth).ok_or(Error::Malformed)? = items;
                    }
                }
                _ => require(matches!(first, FALSE | TRUE | NULL) && self.skip(first))?,
            }
        }
    }

    /// Reads a value and refuses any but `expected`.
    pub fn expect<T: Field<'a> + PartialEq>(&mut self, expected: T) -> Result<(), Error> {
        require(T::read(self)? == expected)
    }

    #[inline(never)]
    pub fn expect_array(&mut self, items: u64) -> Result<(), Error> {
        require(self.array()? == items)
    }

    #[inline(never)]
    fn head(&mut self, major: u8, most: u64) -> Result<u64, Error> {
        let first = self.take(1)?[0];
        let (width, least) = match first & 31 {
            0..24 => (0, 0),
            24 => (1, 24),
            25 => (2, 1 << 8),
            26 => (4, 1 << 16),
            27 => (8, 1 << 32),
            _ => return Err(Error::Malformed),
        };
        let value = match self.take(width)? {
            [] => u64::from(first & 31),
            digits => digits.iter().fold(0, |value, &digit| value << 8 | u64::from(digit)),
        };
        require(first >> 5 == major && (least..=most).contains(&value))?;
        Ok(value)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Error> {
        self.0.split_off(..length).ok_or(Error::Malformed)
    }

    fn skip(&mut self, byte: u8) -> bool {
        self.0.first() == Some(&byte) && self.take(1).is_ok()
    }
}

/// Fills a caller's buffer. Running out of room is reported once, by [`Writer::finish`].
pub struct Writer<'b> {
    buffer: &'b mut [u8],
    length: usize,
}

impl<'b> Writer<'b> {
    pub fn new(buffer: &'b mut [u8]) -> Self {
        Self { buffer, length: 0 }
    }

    pub fn array(&mut self, items: u64) {
        self.head(ARRAY, items);
    }

    /// Appends bytes that are already encoded.
    #[inline(never)]
    pub fn raw(&mut self, bytes: &[u8]) {
        let end = self.length.saturating_add(bytes.len());
        if let Some(room) = self.buffer.get_mut(self.length..end) {
            room.copy_from_slice(bytes);
        }
        self.length = end;
    }

    /// Writes a byte string that holds whatever `inner` writes.
    pub fn wrapped(&mut self, inner: &dyn Fn(&mut Writer)) {
        let mut counter = Writer::new(&mut []);
        inner(&mut counter);
        self.head(BYTES, counter.length as u64);
        inner(self);
    }

    pub fn finish(self) -> Result<&'b [u8], Error> {
        self.buffer.get(..self.length).ok_or(Error::TooLarge)
    }

    #[inline(never)]
    fn head(&mut self, major: u8, value: u64) {
        let (info, width) = match value {
            0..24 => (value as u8, 0),
            24..0x100 => (24, 1),
            0x100..0x1_0000 => (25, 2),
            0x1_0000..0x1_0000_0000 => (26, 4),
            _ => (27, 8),
        };
        self.raw(&[major << 5 | info]);
        self.raw(&value.to_be_bytes()[8 - width..]);
    }
}

impl Field<'_> for u64 {
    fn read(reader: &mut Reader) -> Result<Self, Error> {
        reader.head(UNSIGNED, u64::MAX)
    }

    fn write(&self, writer: &mut Writer) {
        writer.head(UNSIGNED, *self);
    }
}

impl Field<'_> for bool {
    fn read(reader: &mut Reader) -> Result<Self, Error> {
        let value = reader.skip(TRUE);
        require(value || reader.skip(FALSE)).map(|()| value)
    }

    fn write(&self, writer: &mut Writer) {
        writer.raw(&[if *self { TRUE } else { FALSE }]);
    }
}

impl<'a> Field<'a> for &'a [u8] {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
        let length = reader.head(BYTES, MAX_RECORD as u64)?;
        reader.take(length as usize)
    }

    #[inline(never)]
    fn write(&self, writer: &mut Writer) {
        writer.head(BYTES, self.len() as u64);
        writer.raw(self);
    }
}

impl<'a> Field<'a> for &'a str {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
        let length = reader.head(TEXT, MAX_TEXT)?;
        str::from_utf8(reader.take(length as usize)?).map_err(|_| Error::Malformed)
    }

    #[inline(never)]
    fn write(&self, writer: &mut Writer) {
        writer.head(TEXT, self.len() as u64);
        writer.raw(self.as_bytes());
    }
}

impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
        if reader.skip(NULL) { Ok(None) } else { T::read(reader).map(Some) }
    }

    fn write(&self, writer: &mut Writer) {
        match self {
            Some(value) => value.write(writer),
            None => writer.raw(&[NULL]),
        }
    }
}

impl<'a, T: Field<'a>, const N: usize> Field<'a> for heapless::Vec<T, N> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
        let mut items = Self::new();
        for _ in 0..reader.array()? {
            items.push(T::read(reader)?).map_err(|_| Error::Malformed)?;
        }
        Ok(items)
    }

    fn write(&self, writer: &mut Writer) {
        writer.array(self.len() as u64);
        self.iter().for_each(|item| item.write(writer));
    }
}

/// One item of any type, still encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Raw<'a>(pub &'a [u8]);

impl<'a> Raw<'a> {
    /// The items of an array; none for any other type.
    pub fn items(self) -> Sequence<'a> {
        let mut reader = Reader(self.0);
        Sequence(if reader.array().is_ok() { reader.0 } else { &[] })
    }
}

impl<'a> Field<'a> for Raw<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
        reader.item().map(Self)
    }

    fn write(&self, writer: &mut Writer) {
        writer.raw(self.0);
    }
}

/// Encoded items laid end to end. It stops at the first malformed one.
#[derive(Clone, Debug)]
pub struct Sequence<'a>(pub &'a [u8]);

impl<'a> Iterator for Sequence<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let mut reader = Reader(self.0);
        let item = reader.item().ok()?;
        self.0 = reader.0;
        Some(item)
    }
}

/// Declares a struct that is encoded as an array: the constants in brackets, then its fields in order. The optional
/// `where` names a method that a decoded value must pass.
macro_rules! array {
    (
        $(#[$meta:meta])*
        struct $name:ident $(<$life:lifetime>)? [$($constant:expr),*] $(where $check:ident)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name $(<$life>)? {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        const _: () = {
            use $crate::ssh::Error;
            use $crate::ssh::cbor::{Field, Reader, Writer};

            impl<'a> Field<'a> for $name $(<$life>)? {
                fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
                    reader.expect_array(0 $(+ { let _ = $constant; 1 })* $(+ <$type as Field>::ITEMS)*)?;
                    $(reader.expect($constant)?;)*
                    let value = Self { $($field: Field::read(reader)?,)* };
                    $($crate::ssh::cbor::require(value.$check())?;)?
                    Ok(value)
                }

                fn write(&self, writer: &mut Writer) {
                    writer.array(0 $(+ { let _ = $constant; 1 })* $(+ <$type as Field>::ITEMS)*);
                    $(Field::write(&$constant, writer);)*
                    $(self.$field.write(writer);)*
                }
            }
        };
    };
}

/// The second field of every record.
pub const VERSION: u64 = 1;
