//! Close codes, and what each asks of a node.

use core::fmt::{self, Write};

use crate::link::Profile;

pub const NORMAL: u16 = 1000;
pub const TOO_LARGE: u16 = 1009;
pub const UNAUTHORIZED: u16 = 4401;
pub const DISABLED: u16 = 4403;
pub const UPDATE_REQUIRED: u16 = 4406;
pub const SUPERSEDED: u16 = 4409;
pub const HANDSHAKE_REFUSED: u16 = 4410;
pub const REPAIR: u16 = 4411;

/// Why one end closes a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Close {
    pub code: u16,
    /// A WebSocket close frame holds no more.
    pub reason: heapless::String<123>,
}

impl Close {
    /// The reason is cut to fit, and loses its control characters, since it ends up in logs.
    pub fn new(code: u16, reason: impl fmt::Display) -> Self {
        Self::formatted(code, format_args!("{reason}"))
    }

    pub(crate) fn refused(reason: &str) -> Self {
        Self::formatted(HANDSHAKE_REFUSED, format_args!("handshake refused: {reason}"))
    }

    pub fn too_large() -> Self {
        Self::new(TOO_LARGE, "frame exceeds 1048576 bytes")
    }

    pub fn superseded() -> Self {
        Self::new(SUPERSEDED, "replaced by a newer connection for this node")
    }

    fn formatted(code: u16, reason: fmt::Arguments<'_>) -> Self {
        struct Clip(heapless::String<123>);
        impl Write for Clip {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                text.chars().filter(|c| !c.is_control()).try_for_each(|c| self.0.push(c)).map_err(|_| fmt::Error)
            }
        }
        let mut clip = Clip(heapless::String::new());
        let _cut_short = clip.write_fmt(reason);
        Self { code, reason: clip.0 }
    }
}

impl fmt::Display for Close {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.reason, self.code)
    }
}

/// What a node does after the plane has closed its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    Redial,
    /// Forget the plane's link key, so that the next dial registers.
    DropPin,
    /// Undo an update that has not committed, and exit.
    RollBackAndExit,
    Exit,
}

impl Reaction {
    pub fn to(code: u16, profile: Profile, established: bool) -> Self {
        match (code, profile) {
            (UPDATE_REQUIRED, _) if established || profile == Profile::Plain => Self::RollBackAndExit,
            // A `limpet/1` plane tells clones apart, so the loser can keep trying without a fight.
            (SUPERSEDED, Profile::Plain) => Self::Exit,
            (REPAIR, Profile::Plain) if !established => Self::DropPin,
            _ => Self::Redial,
        }
    }
}
