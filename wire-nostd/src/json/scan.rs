//! The one JSON scanner: it checks a document once, without recursion, then hands out slices of it.

use super::{FromJson, Text, text};

/// Deeper documents are refused.
pub const MAX_DEPTH: u32 = 32;

/// The text of one well-formed JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a>(&'a str);

impl<'a> Value<'a> {
    pub const NULL: Value<'static> = Value("null");

    pub fn parse(text: &'a str) -> Option<Self> {
        let (value, rest) = split_value(text)?;
        rest.bytes().all(is_space).then_some(value)
    }

    pub fn as_str(self) -> &'a str {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    /// The items of an array.
    pub fn items(self) -> Option<impl Iterator<Item = Value<'a>> + Clone> {
        self.0.strip_prefix('[').map(Children)
    }

    /// The members of an object, in document order.
    pub fn members(self) -> Option<impl Iterator<Item = (Text<'a>, Value<'a>)> + Clone> {
        let mut children = Children(self.0.strip_prefix('{')?);
        Some(core::iter::from_fn(move || Some((Text::from_json(children.next()?)?, children.next()?))))
    }

    /// Finds the named members of an object in one pass. Of a repeated name the last counts, as in JavaScript.
    pub fn pick<const N: usize>(self, names: [&str; N]) -> Option<[Option<Value<'a>>; N]> {
        let mut found = [None; N];
        self.pick_into(&names, &mut found).map(|()| found)
    }

    /// Reads one member of an object.
    pub fn get<T: FromJson<'a>>(self, name: &str) -> Option<T> {
        let [member] = self.pick([name])?;
        T::from_member(member)
    }

    // Not generic, so that every message shares one copy.
    fn pick_into(self, names: &[&str], found: &mut [Option<Value<'a>>]) -> Option<()> {
        for (name, value) in self.members()? {
            if let Some((_, slot)) = names.iter().zip(found.iter_mut()).find(|(wanted, _)| name == **wanted) {
                *slot = Some(value);
            }
        }
        Some(())
    }
}

/// The values inside a checked array or object; member names count as values.
#[derive(Clone)]
struct Children<'a>(&'a str);

impl<'a> Iterator for Children<'a> {
    type Item = Value<'a>;

    fn next(&mut self) -> Option<Value<'a>> {
        let start = self.0.bytes().position(|byte| !is_space(byte) && byte != b',' && byte != b':')?;
        let (value, rest) = split_value(self.0.get(start..)?)?;
        self.0 = rest;
        Some(value)
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

fn split_value(text: &str) -> Option<(Value<'_>, &str)> {
    let mut cursor = Cursor { bytes: text.as_bytes(), at: 0 };
    cursor.skip(is_space);
    let start = cursor.at;
    cursor.value()?;
    Some((Value(text.get(start..cursor.at)?), text.get(cursor.at..)?))
}

struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl Cursor<'_> {
    fn value(&mut self) -> Option<()> {
        // One bit per open container, set for an object.
        let (mut objects, mut depth) = (0u32, 0);
        loop {
            match self.token()? {
                open @ (b'{' | b'[') => {
                    if depth == MAX_DEPTH {
                        return None;
                    }
                    let is_object = open == b'{';
                    self.skip(is_space);
                    if !self.eat(if is_object { b"}" } else { b"]" }) {
                        (objects, depth) = (objects << 1 | u32::from(is_object), depth + 1);
                        if is_object {
                            self.member_name()?;
                        }
                        continue;
                    }
                }
                b'"' => self.string()?,
                b't' if self.eat(b"rue") => {}
                b'f' if self.eat(b"alse") => {}
                b'n' if self.eat(b"ull") => {}
                _ => {
                    self.at -= 1;
                    self.number()?;
                }
            }
            // A value has ended: close containers until a comma asks for the next one.
            loop {
                if depth == 0 {
                    return Some(());
                }
                match (self.token()?, objects & 1 == 1) {
                    (b',', true) => break self.member_name()?,
                    (b',', false) => break,
                    (b'}', true) | (b']', false) => (objects, depth) = (objects >> 1, depth - 1),
                    _ => return None,
                }
            }
        }
    }

    fn member_name(&mut self) -> Option<()> {
        (self.token()? == b'"').then_some(())?;
        self.string()?;
        (self.token()? == b':').then_some(())
    }

    fn string(&mut self) -> Option<()> {
        loop {
            self.skip(|byte| byte >= 0x20 && byte != b'"' && byte != b'\\');
            match self.next()? {
                b'"' => return Some(()),
                b'\\' => self.at += text::unescape(self.bytes.get(self.at..)?)?.1,
                _ => return None,
            }
        }
    }

    fn number(&mut self) -> Option<()> {
        self.eat(b"-");
        if !self.eat(b"0") {
            self.digits()?;
        }
        if self.eat(b".") {
            self.digits()?;
        }
        if self.eat(b"e") || self.eat(b"E") {
            let _signed = self.eat(b"+") || self.eat(b"-");
            self.digits()?;
        }
        Some(())
    }

    fn digits(&mut self) -> Option<()> {
        let start = self.at;
        self.skip(|byte| byte.is_ascii_digit());
        (self.at > start).then_some(())
    }

    fn token(&mut self) -> Option<u8> {
        self.skip(is_space);
        self.next()
    }

    fn next(&mut self) -> Option<u8> {
        let byte = *self.bytes.get(self.at)?;
        self.at += 1;
        Some(byte)
    }

    fn eat(&mut self, word: &[u8]) -> bool {
        let found = self.bytes.get(self.at..self.at + word.len()) == Some(word);
        self.at += if found { word.len() } else { 0 };
        found
    }

    fn skip(&mut self, wanted: impl Fn(u8) -> bool) {
        while self.bytes.get(self.at).is_some_and(|&byte| wanted(byte)) {
            self.at += 1;
        }
    }
}
