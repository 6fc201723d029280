//! JSON without allocation. Values borrow the received text, and one table per message drives both directions.

#[macro_use]
mod record;
mod scan;
mod text;
mod types;

use core::fmt::{self, Write};

pub use scan::{MAX_DEPTH, Value};
pub use text::Text;
pub use types::{Lenient, List, Map, Nullable, Object, Positive, RoundedUp};

/// A type that can be read from a JSON value.
pub trait FromJson<'a>: Sized {
    fn from_json(value: Value<'a>) -> Option<Self>;

    /// What a missing member reads as. `None` makes the member required.
    fn absent() -> Option<Self> {
        None
    }

    fn from_member(member: Option<Value<'a>>) -> Option<Self> {
        member.map_or_else(Self::absent, Self::from_json)
    }
}

/// A type that can be written as a JSON value.
pub trait ToJson {
    fn write(&self, out: &mut dyn Write) -> fmt::Result;

    /// Whether an object leaves this member out.
    fn is_absent(&self) -> bool {
        false
    }
}

/// Reads a whole document.
pub fn parse<'a, T: FromJson<'a>>(text: &'a str) -> Option<T> {
    T::from_json(Value::parse(text)?)
}

/// Displays a value as JSON: `Json(&event).to_string()`.
pub struct Json<'a>(pub &'a dyn ToJson);

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.write(f)
    }
}
