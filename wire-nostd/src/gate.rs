//! The two gates that a node's `ready` must pass.

use crate::PROTOCOL_VERSION;
use crate::close::{self, Close};
use crate::event::Ready;
use crate::json::Text;

pub const MIN_NODE_VERSION: &str = "0.17.0";

/// The leading dotted numbers of a version. A suffix is ignored, and anything unreadable is zero.
pub fn version_order(version: &str) -> [u32; 4] {
    let end = version.find(|letter: char| !letter.is_ascii_digit() && letter != '.').unwrap_or(version.len());
    let mut parts = version[..end].split('.');
    core::array::from_fn(|_| parts.next().and_then(|part| part.parse().ok()).unwrap_or(0))
}

/// Why a node is held: connected, but offline for everything except `update`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hold {
    /// How the hold ends if nobody rescues the node.
    pub close: Close,
    /// False for a downgrade attempt, whose claims about itself must not be stored.
    pub trust_identity: bool,
}

/// `sealed` tells whether the `ready` arrived on an encrypted link.
pub fn check(ready: &Ready<'_>, sealed: bool) -> Option<Hold> {
    let hold = |reason: core::fmt::Arguments<'_>, trust_identity| {
        Some(Hold { close: Close::new(close::UPDATE_REQUIRED, reason), trust_identity })
    };
    let version = ready.agent_version.unwrap_or(Text::new("unknown"));
    if version_order(version.as_plain().unwrap_or("")) < version_order(MIN_NODE_VERSION) {
        return hold(format_args!("subshell {MIN_NODE_VERSION} or newer required (this node is {version})"), true);
    }
    let speaks = ready.protocol_version;
    if speaks != PROTOCOL_VERSION {
        return hold(format_args!("protocol v{PROTOCOL_VERSION} required (this node speaks v{speaks})"), true);
    }
    if !sealed {
        return hold(format_args!("this node must pair its encryption key (subshell update + re-register)"), false);
    }
    None
}
