//! Numbers, optional members, lists and objects.

use core::fmt::{self, Write};

use super::{FromJson, Text, ToJson, Value};

/// Splits a number into its whole part and whether a fraction is left. Exponents are not read: no peer writes them
/// for these magnitudes, and a float parser is large on MIPS.
fn whole_part(value: Value<'_>) -> Option<(&str, bool)> {
    let (whole, fraction) = value.as_str().split_once('.').unwrap_or((value.as_str(), ""));
    fraction.bytes().all(|byte| byte.is_ascii_digit()).then_some(())?;
    Some((whole, fraction.bytes().any(|byte| byte != b'0')))
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl FromJson<'_> for $int {
            fn from_json(value: Value<'_>) -> Option<Self> {
                let (whole, _) = whole_part(value).filter(|(_, fraction)| !fraction)?;
                match whole.parse::<u64>() {
                    Ok(number) => number.try_into().ok(),
                    Err(_) => whole.parse::<i64>().ok()?.try_into().ok(),
                }
            }
        }

        impl ToJson for $int {
            fn write(&self, out: &mut dyn Write) -> fmt::Result {
                write!(out, "{self}")
            }
        }
    )*};
}
integers!(u16, u32, u64, i32, i64);

/// An integer above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Positive(pub u64);

impl FromJson<'_> for Positive {
    fn from_json(value: Value<'_>) -> Option<Self> {
        u64::from_json(value).filter(|&number| number > 0).map(Self)
    }
}

impl ToJson for Positive {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        self.0.write(out)
    }
}

/// A number above zero that may have a fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoundedUp(pub u64);

impl FromJson<'_> for RoundedUp {
    fn from_json(value: Value<'_>) -> Option<Self> {
        let (whole, fraction) = whole_part(value)?;
        Some(Self(whole.parse::<u64>().ok()?.checked_add(fraction.into())?)).filter(|number| number.0 > 0)
    }
}

impl ToJson for RoundedUp {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        self.0.write(out)
    }
}

impl FromJson<'_> for bool {
    fn from_json(value: Value<'_>) -> Option<Self> {
        value.as_str().parse().ok()
    }
}

impl ToJson for bool {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        out.write_str(if *self { "true" } else { "false" })
    }
}

impl ToJson for &str {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        Text::new(self).write(out)
    }
}

impl<'a> FromJson<'a> for Value<'a> {
    fn from_json(value: Value<'a>) -> Option<Self> {
        Some(value)
    }
}

impl ToJson for Value<'_> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        out.write_str(self.as_str())
    }
}

/// A member that may be absent. `null` is not absent.
impl<'a, T: FromJson<'a>> FromJson<'a> for Option<T> {
    fn from_json(value: Value<'a>) -> Option<Self> {
        T::from_json(value).map(Some)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}

impl<T: ToJson> ToJson for Option<T> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        match self {
            Some(value) => value.write(out),
            None => Value::NULL.write(out),
        }
    }

    fn is_absent(&self) -> bool {
        self.is_none()
    }
}

/// A required member that may be `null`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nullable<T>(pub Option<T>);

impl<'a, T: FromJson<'a>> FromJson<'a> for Nullable<T> {
    fn from_json(value: Value<'a>) -> Option<Self> {
        if value.is_null() { Some(Self(None)) } else { Option::from_json(value).map(Self) }
    }
}

impl<T: ToJson> ToJson for Nullable<T> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        self.0.write(out)
    }
}

/// An optional member that is dropped when misshapen, instead of spoiling its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lenient<T>(pub Option<T>);

impl<'a, T: FromJson<'a>> FromJson<'a> for Lenient<T> {
    fn from_json(value: Value<'a>) -> Option<Self> {
        Some(Self(T::from_json(value)))
    }

    fn absent() -> Option<Self> {
        Some(Self(None))
    }
}

impl<T: ToJson> ToJson for Lenient<T> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        self.0.write(out)
    }

    fn is_absent(&self) -> bool {
        self.0.is_none()
    }
}

/// An array: a slice to be written, or received text whose items have all been checked.
#[derive(Clone, Copy, Debug)]
pub enum List<'a, T> {
    Of(&'a [T]),
    Received(Value<'a>),
}

impl<'a, T: FromJson<'a> + Copy> List<'a, T> {
    pub fn iter(&self) -> impl Iterator<Item = T> + use<'a, T> {
        let (mut slice, mut received) = match *self {
            Self::Of(slice) => (slice.iter(), None),
            Self::Received(value) => ([].iter(), value.items()),
        };
        core::iter::from_fn(move || slice.next().copied().or_else(|| T::from_json(received.as_mut()?.next()?)))
    }
}

impl<'a, T: FromJson<'a>> FromJson<'a> for List<'a, T> {
    fn from_json(value: Value<'a>) -> Option<Self> {
        value.items()?.all(|item| T::from_json(item).is_some()).then_some(Self::Received(value))
    }
}

impl<T: ToJson> ToJson for List<'_, T> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        match self {
            Self::Received(value) => value.write(out),
            Self::Of(items) => write_array(out, &mut items.iter().map(|item| item as &dyn ToJson)),
        }
    }
}

fn write_array(out: &mut dyn Write, items: &mut dyn Iterator<Item = &dyn ToJson>) -> fmt::Result {
    out.write_char('[')?;
    for (index, item) in items.enumerate() {
        out.write_str(if index == 0 { "" } else { "," })?;
        item.write(out)?;
    }
    out.write_char(']')
}

/// An object whose members are all strings.
#[derive(Clone, Copy, Debug)]
pub enum Map<'a> {
    Of(&'a [(Text<'a>, Text<'a>)]),
    Received(Value<'a>),
}

impl<'a> Map<'a> {
    pub fn iter(&self) -> impl Iterator<Item = (Text<'a>, Text<'a>)> + use<'a> {
        let (mut slice, mut received) = match *self {
            Self::Of(slice) => (slice.iter(), None),
            Self::Received(value) => ([].iter(), value.members()),
        };
        core::iter::from_fn(move || {
            slice.next().copied().or_else(|| {
                let (name, value) = received.as_mut()?.next()?;
                Some((name, Text::from_json(value)?))
            })
        })
    }
}

impl<'a> FromJson<'a> for Map<'a> {
    fn from_json(value: Value<'a>) -> Option<Self> {
        value.members()?.all(|(_, member)| Text::from_json(member).is_some()).then_some(Self::Received(value))
    }
}

impl ToJson for Map<'_> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        match self {
            Self::Received(value) => value.write(out),
            Self::Of(pairs) => write_object(out, &mut pairs.iter().map(|(name, value)| (*name, value as &dyn ToJson))),
        }
    }
}

/// An object to be written, member by member.
pub struct Object<'a>(pub &'a [(&'a str, &'a dyn ToJson)]);

impl ToJson for Object<'_> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        write_object(out, &mut self.0.iter().map(|&(name, value)| (Text::new(name), value)))
    }
}

fn write_object(out: &mut dyn Write, members: &mut dyn Iterator<Item = (Text<'_>, &dyn ToJson)>) -> fmt::Result {
    out.write_char('{')?;
    for (index, (name, value)) in members.filter(|(_, value)| !value.is_absent()).enumerate() {
        out.write_str(if index == 0 { "" } else { "," })?;
        name.write(out)?;
        out.write_char(':')?;
        value.write(out)?;
    }
    out.write_char('}')
}
