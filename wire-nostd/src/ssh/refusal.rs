//! Why bytes were not accepted, and why the voters refused a command.

use core::fmt;

use super::cbor::{Field, Reader, Writer};

/// A fault in what a peer sent or a file held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Malformed,
    TooLarge,
    NotAnId,
    BadSignature,
    NoQuorum,
    ForeignNetwork,
    UnknownRequester,
    /// The intent or entry does not follow the head of the log.
    Stale,
    Clock,
    AlreadySigned,
    /// A result for another request, or one that its own records do not bear out.
    Mismatch,
    Rollback,
    Late,
    Unresolved,
    Performed,
    WrongFence,
}

impl Error {
    pub fn message(self) -> &'static str {
        match self {
            Self::Malformed => "a record is malformed",
            Self::TooLarge => "a record is too large",
            Self::NotAnId => "expected 64 hexadecimal digits",
            Self::BadSignature => "a signature is wrong",
            Self::NoQuorum => "the result is not signed by three of the four voters",
            Self::ForeignNetwork => "this is not the pinned network, or not its current epoch",
            Self::UnknownRequester => "this key is not a member: ask a root to run `limpet ssh admit`",
            Self::Stale => "the log has moved on: try again",
            Self::Clock => "the voters' clocks differ by more than a second: check their time service",
            Self::AlreadySigned => "the voter has signed another entry at this height",
            Self::Mismatch => "the result does not answer this request",
            Self::Rollback => "the result is older than one already seen",
            Self::Late => "the permit came too late",
            Self::Unresolved => "the board stopped during a session: its operator must run `limpet ssh fence`",
            Self::Performed => "this session has already run: request a new one",
            Self::WrongFence => "the fence is not the operator's, or not for the board's present state",
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl core::error::Error for Error {}

macro_rules! refusals {
    ($($name:ident = $number:literal, $code:literal, $message:literal;)*) => {
        /// The rule that a command broke. Voters sign it along with the protocol's coarser code.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Refusal {
            $($name = $number,)*
        }

        impl Refusal {
            /// 2 capacity, 3 no authority, 12 stale snapshot, 21 below the floor, 37 wrong epoch.
            pub fn code(self) -> u64 {
                match self {
                    $(Self::$name => $code,)*
                }
            }

            pub fn message(self) -> &'static str {
                match self {
                    $(Self::$name => $message,)*
                }
            }
        }

        impl Field<'_> for Refusal {
            fn read(reader: &mut Reader) -> Result<Self, Error> {
                match u64::read(reader)? {
                    $($number => Ok(Self::$name),)*
                    _ => Err(Error::Malformed),
                }
            }

            fn write(&self, writer: &mut Writer) {
                (*self as u64).write(writer);
            }
        }
    };
}

refusals! {
    Capacity = 1, 2, "the network or member has reached a limit";
    WrongCaller = 2, 3, "this key may not do that";
    NotMember = 3, 3, "a member is not admitted, has expired or was revoked";
    NoGrant = 4, 3, "a grant is missing, has expired or was revoked: ask a root to run `limpet ssh grant`";
    Unknown = 5, 3, "there is no such record";
    Exists = 6, 3, "that id has been used before";
    KeyTaken = 7, 3, "the key is weak, or already has another use or owner";
    BadProfile = 8, 3, "the profile or consent does not match the deployment";
    BadProof = 9, 3, "the proof does not show possession of the SSH key";
    Withdrawn = 10, 3, "the service was withdrawn";
    ServiceExpired = 11, 3, "the service has expired: consent and register again";
    WrongPurpose = 12, 3, "the purpose is not the service's";
    BadExpiry = 13, 3, "the session would be too short, or outlast the service's limit or a credential";
    Revoked = 14, 3, "the session was revoked";
    Expired = 15, 3, "the session's time is up";
    NotAccepted = 16, 3, "the session has not been accepted";
    Busy = 17, 3, "the service has another session: wait for it or revoke it";
    AlreadyDone = 18, 3, "that has already been done";
    WrongGeneration = 19, 3, "the service is at another generation";
    StaleSnapshot = 20, 12, "the records changed meanwhile: try again";
    BelowFloor = 21, 21, "the voters are behind what this requester has seen";
    WrongEpoch = 22, 37, "the voters are in an older epoch";
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl core::error::Error for Refusal {}
