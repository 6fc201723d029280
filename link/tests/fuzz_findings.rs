//! Inputs that once broke a parser.

use limpet_link::Endpoint;

/// Such a URL was accepted, then stored in a form that could not be read back.
#[test]
fn brackets_hold_only_an_ipv6_address() {
    for url in ["http://[]", "http://[plane]", "http://a[::1]"] {
        assert!(Endpoint::parse(url).is_err(), "{url}");
    }
    assert_eq!(Endpoint::parse("http://[::1]:8080/").unwrap().to_string(), "http://[::1]:8080");
}
