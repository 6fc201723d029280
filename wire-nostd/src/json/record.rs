//! Macros that turn one table of members into a type, its validator and its writer.

/// Declares structs that are JSON objects. Each field is `rust_name "jsonName": Type`; a lifetime must be `'a`.
/// Unknown members are ignored.
#[macro_export]
macro_rules! json_struct {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident $(<$life:lifetime>)? {
        $($(#[$field_meta:meta])* $field:ident $key:literal: $type:ty),* $(,)?
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy)]
        $vis struct $name $(<$life>)? {
            $($(#[$field_meta])* pub $field: $type),*
        }

        impl<'a> $crate::json::FromJson<'a> for $name $(<$life>)? {
            fn from_json(value: $crate::json::Value<'a>) -> Option<Self> {
                let [$($field),*] = value.pick([$($key),*])?;
                Some(Self { $($field: $crate::json::FromJson::from_member($field)?),* })
            }
        }

        impl $(<$life>)? $crate::json::ToJson for $name $(<$life>)? {
            fn write(&self, out: &mut dyn core::fmt::Write) -> core::fmt::Result {
                $crate::json::ToJson::write(&$crate::json::Object(&[$(($key, &self.$field)),*]), out)
            }
        }
    )*};
}

/// Declares an enum of JSON objects that one member tells apart.
macro_rules! json_enum {
    ($(#[$meta:meta])* pub enum $name:ident<'a> by $tag:literal {
        $($(#[$variant_meta:meta])* $variant:ident $label:literal {
            $($(#[$field_meta:meta])* $field:ident $key:literal: $type:ty),* $(,)?
        }),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy)]
        // No allocator to box the large variants with.
        #[allow(clippy::large_enum_variant)]
        pub enum $name<'a> {
            $($(#[$variant_meta])* $variant { $($(#[$field_meta])* $field: $type),* }),*
        }

        impl $name<'_> {
            /// The wire name of every variant.
            pub const NAMES: &'static [&'static str] = &[$($label),*];

            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $label),*
                }
            }
        }

        impl<'a> $crate::json::FromJson<'a> for $name<'a> {
            fn from_json(value: $crate::json::Value<'a>) -> Option<Self> {
                let tag: $crate::json::Text<'_> = value.get($tag)?;
                $(if tag == $label {
                    let [$($field),*] = value.pick([$($key),*])?;
                    return Some(Self::$variant { $($field: $crate::json::FromJson::from_member($field)?),* });
                })*
                None
            }
        }

        impl $crate::json::ToJson for $name<'_> {
            fn write(&self, out: &mut dyn core::fmt::Write) -> core::fmt::Result {
                match self {
                    $(Self::$variant { $($field),* } => {
                        $crate::json::Object(&[($tag, &$label), $(($key, $field)),*]).write(out)
                    })*
                }
            }
        }
    };
}
