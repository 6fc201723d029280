//! Inputs that once broke a parser.

use limpet_wire::json::{self, Json, RoundedUp};

/// Transfer ids and agent instances are random `u64`s, so half of them are above `i64::MAX`.
#[test]
fn every_integer_that_is_written_can_be_read() {
    assert_eq!(json::parse(&Json(&u64::MAX).to_string()), Some(u64::MAX));
    assert_eq!(json::parse(&Json(&i64::MIN).to_string()), Some(i64::MIN));
    assert_eq!(json::parse::<i64>("9223372036854775808"), None);
    assert_eq!(json::parse::<RoundedUp>("18446744073709551615.5"), None);
}
