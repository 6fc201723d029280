//! The JSON reader and writer against serde_json.

use limpet_wire::json::{FromJson, Json, MAX_DEPTH, RoundedUp, Text, Value};
use serde_json::Value as Theirs;

pub fn seeds() -> Vec<Vec<u8>> {
    let deepest = "[{\"a\":".repeat(16) + "0" + &"}]".repeat(16);
    [
        r#"{"a":[1,-2,0,3.50,4.0,1e3,-0,2E-2],"b":{"":null,"c":true},"\u0061":false}"#,
        r#"["\"\\\/\b\f\n\r\t", "\u00e9\uD83D\ude00\u0000", "é😀"]"#,
        " [ 9223372036854775807 ,\t-9223372036854775808 ,\r\n18446744073709551615 , { } , [ ] ] ",
        &deepest,
    ]
    .map(Vec::from)
    .into()
}

pub fn check(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    let written = Json(&Text::new(text)).to_string();
    assert_eq!(serde_json::from_str::<String>(&written).unwrap(), text);
    match (Value::parse(text), serde_json::from_str::<Theirs>(text)) {
        (Some(ours), Ok(theirs)) => {
            assert!(depth(text) <= MAX_DEPTH);
            assert_same(ours, &theirs);
            return true;
        }
        (None, Ok(_)) => assert!(depth(text) > MAX_DEPTH, "refused {text}"),
        // Ours leaves numbers as text, so it has no range.
        (Some(_), Err(error)) => assert!(error.to_string().starts_with("number out of range"), "{error}: {text}"),
        (None, Err(_)) => {}
    }
    false
}

fn depth(text: &str) -> u32 {
    let (mut bytes, mut quoted, mut open, mut deepest) = (text.bytes(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => open += 1,
            b']' | b'}' if !quoted => open -= 1,
            _ => {}
        }
        deepest = deepest.max(open);
    }
    deepest
}

fn assert_same(ours: Value<'_>, theirs: &Theirs) {
    assert_eq!(ours.is_null(), theirs.is_null());
    assert_eq!(bool::from_json(ours), theirs.as_bool());
    assert_eq!(Text::from_json(ours).map(|text| text.to_string()).as_deref(), theirs.as_str());
    assert_eq!(ours.items().map(Iterator::count), theirs.as_array().map(Vec::len));
    assert_eq!(ours.members().is_some(), theirs.is_object());

    let near =
        |whole: f64, slack: f64| theirs.as_f64().is_some_and(|n| (n - whole).abs() <= slack + whole.abs() * 1e-15);
    match theirs.as_i64() {
        Some(whole) => assert_eq!((i64::from_json(ours), u16::from_json(ours)), (Some(whole), whole.try_into().ok())),
        None => assert!(i64::from_json(ours).is_none_or(|whole| near(whole as f64, 0.0))),
    }
    if let Some(whole) = theirs.as_u64() {
        assert_eq!(u64::from_json(ours), Some(whole));
    }
    assert!(RoundedUp::from_json(ours).is_none_or(|up| up.0 > 0 && near(up.0 as f64 - 0.5, 0.5)));

    for (item, their_item) in ours.items().into_iter().flatten().zip(theirs.as_array().into_iter().flatten()) {
        assert_same(item, their_item);
    }
    if let Some(object) = theirs.as_object() {
        assert!(ours.members().unwrap().all(|(name, _)| object.contains_key(&name.to_string())));
        object.iter().for_each(|(name, member)| assert_same(ours.get(name).unwrap(), member));
    }
}
