//! Strings that are unescaped as they are read, so that reading needs no buffer.

use core::fmt::{self, Write};

use super::{FromJson, ToJson, Value};

/// A string: plain Rust text, or the inside of a JSON string. `Display` gives the unescaped text.
#[derive(Clone, Copy, Default)]
pub struct Text<'a> {
    raw: &'a str,
    escaped: bool,
}

impl<'a> Text<'a> {
    pub const fn new(text: &'a str) -> Self {
        Self { raw: text, escaped: false }
    }

    /// The text, when it needed no escapes. Ids, keys and base64 never do.
    pub fn as_plain(self) -> Option<&'a str> {
        (!self.escaped).then_some(self.raw)
    }

    pub fn is_empty(self) -> bool {
        self.raw.is_empty()
    }

    pub fn chars(self) -> impl Iterator<Item = char> + Clone + 'a {
        let mut rest = self.raw.chars();
        core::iter::from_fn(move || match rest.next()? {
            '\\' if self.escaped => {
                let (letter, length) = unescape(rest.as_str().as_bytes())?;
                rest = rest.as_str().get(length..)?.chars();
                Some(letter)
            }
            letter => Some(letter),
        })
    }
}

/// Reads what follows a backslash: the character and the bytes that it took. A lone surrogate is refused.
pub(super) fn unescape(bytes: &[u8]) -> Option<(char, usize)> {
    let unit = |at: usize| {
        bytes.get(at..at + 4)?.iter().try_fold(0, |sum, &digit| Some(sum << 4 | char::from(digit).to_digit(16)?))
    };
    let letter = match *bytes.first()? {
        same @ (b'"' | b'\\' | b'/') => char::from(same),
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        b'u' => {
            let high = unit(1)?;
            if !(0xd800..0xdc00).contains(&high) {
                return Some((char::from_u32(high)?, 5));
            }
            let low = unit(7).filter(|low| (0xdc00..0xe000).contains(low) && bytes.get(5..7) == Some(b"\\u"))?;
            return Some((char::from_u32(0x10000 + ((high & 0x3ff) << 10 | low & 0x3ff))?, 11));
        }
        _ => return None,
    };
    Some((letter, 1))
}

impl<'a> From<&'a str> for Text<'a> {
    fn from(text: &'a str) -> Self {
        Self::new(text)
    }
}

impl PartialEq for Text<'_> {
    fn eq(&self, other: &Self) -> bool {
        if self.escaped || other.escaped { self.chars().eq(other.chars()) } else { self.raw == other.raw }
    }
}

impl PartialEq<&str> for Text<'_> {
    fn eq(&self, other: &&str) -> bool {
        *self == Text::new(other)
    }
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_plain() {
            Some(plain) => f.write_str(plain),
            None => self.chars().try_for_each(|letter| f.write_char(letter)),
        }
    }
}

impl fmt::Debug for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f)
    }
}

impl<'a> FromJson<'a> for Text<'a> {
    fn from_json(value: Value<'a>) -> Option<Self> {
        let raw = value.as_str().strip_prefix('"')?.strip_suffix('"')?;
        Some(Self { raw, escaped: raw.contains('\\') })
    }
}

impl ToJson for Text<'_> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        out.write_char('"')?;
        let mut rest = self.raw;
        let needs_escape = |byte: u8| !self.escaped && (byte < 0x20 || byte == b'"' || byte == b'\\');
        while let Some(at) = rest.bytes().position(needs_escape) {
            out.write_str(&rest[..at])?;
            match rest.as_bytes()[at] {
                b'\n' => out.write_str("\\n"),
                b'\r' => out.write_str("\\r"),
                b'"' => out.write_str("\\\""),
                b'\\' => out.write_str("\\\\"),
                control => write!(out, "\\u{control:04x}"),
            }?;
            rest = &rest[at + 1..];
        }
        out.write_str(rest)?;
        out.write_char('"')
    }
}
