//! A board's local consent, which its administrator carries to the operator by hand.

use super::cbor::VERSION;
use super::{Consent, Id, Label, MAXIMUM_SECONDS, Profile, kind};

array! {
    struct Offer<'a> [kind::OFFER, VERSION] where is_valid {
        /// The fingerprint of a trust descriptor.
        network: Id,
        operator: Id,
        service: Id,
        host_key: Id,
        /// The path of the command on the board.
        command: Label<'a>,
        command_sha256: Id,
        purpose: Label<'a>,
        maximum_seconds: u64,
        pty: bool,
        auto_accept: bool,
    }
}

impl Offer<'_> {
    /// Starts the text form, which continues in unpadded base64url.
    pub const PREFIX: &'static str = "offer_";

    /// Whether a registered service asks for no more than the board consented to.
    pub fn covers(&self, profile: &Profile, consent: &Consent) -> bool {
        (profile.operator, profile.service) == (self.operator, self.service)
            && (profile.host_key, profile.command_sha256) == (self.host_key, self.command_sha256)
            && profile.purpose == self.purpose
            && profile.maximum_seconds <= self.maximum_seconds
            && (consent.pty, consent.auto_accept) == (self.pty, self.auto_accept)
    }

    fn is_valid(&self) -> bool {
        (1..=MAXIMUM_SECONDS).contains(&self.maximum_seconds)
    }
}
