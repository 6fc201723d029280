//! The first field of each record, which says what it is.

pub const ENVELOPE: u64 = 0;
pub const TRUST: u64 = 10;
pub const ENTRY: u64 = 14;
pub const INTENT: u64 = 20;
pub const CHALLENGE: u64 = 21;
pub const STATEMENT: u64 = 23;
pub const OUTCOME: u64 = 24;
pub const REQUESTER: u64 = 56;
pub const FENCE: u64 = 57;
pub const GREETING: u64 = 58;
pub const REPORT: u64 = 59;
pub const OFFER: u64 = 60;

pub const GRANT: u64 = 102;
pub const CONSENT: u64 = 105;
pub const DESIRED: u64 = 117;
pub const MEMBER: u64 = 125;
pub const DEPLOYMENT: u64 = 129;
pub const SERVICE: u64 = 132;
pub const SESSION: u64 = 133;
pub const RESERVATION: u64 = 134;

pub const DOMAIN: u64 = 200;
pub const DOMAIN_RESULT: u64 = 201;
