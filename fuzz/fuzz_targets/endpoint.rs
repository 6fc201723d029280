//! Plane URLs, which come from join strings, enrollment replies and commands.
#![no_main]

// The one file, rather than the link crate with its TLS stack.
#[allow(dead_code)]
#[path = "../../link/src/endpoint.rs"]
mod endpoint;

mod http {
    pub use ::http::Uri;
}

use endpoint::Endpoint;

fn printable(text: &str) -> &str {
    text
}

libfuzzer_sys::fuzz_target!(|rest: &str| {
    for scheme in ["", "http://", "pinned://"] {
        let Ok(endpoint) = Endpoint::parse(&format!("{scheme}{rest}")) else { continue };
        let shown = endpoint.to_string();
        assert!(!shown.contains(|letter: char| letter.is_ascii_control() || ", '\"$`".contains(letter)), "{shown}");
        assert_eq!(Endpoint::parse(&shown), Ok(endpoint));
    }
});
