//! The classes of a board's local policy.

use core::fmt;

use crate::command::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Terminal,
    Exec,
    Files,
    Forward,
    Service,
    Update,
    Ssh,
}

impl Class {
    pub const ALL: [Self; 7] =
        [Self::Terminal, Self::Exec, Self::Files, Self::Forward, Self::Service, Self::Update, Self::Ssh];

    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|class| class.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        ["terminal", "exec", "files", "forward", "service", "update", "ssh"][self as usize]
    }

    /// The class that must be allowed, or `None` for a command that always is. There is no catch-all arm, so a new
    /// command cannot be added without a class.
    pub fn of(command: &Command<'_>) -> Option<Self> {
        use Command::*;
        Some(match command {
            Rekey { .. } | Ping {} | Inventory {} | RotateKey { .. } => return None,
            Launch { .. }
            | Terminate { .. }
            | Kill { .. }
            | PromptDeliver { .. }
            | Input { .. }
            | Resize { .. }
            | Capture { .. }
            | PaneSize { .. }
            | PaneCursor { .. }
            | LogRead { .. }
            | TailStart { .. }
            | TailStop { .. }
            | OpenPane { .. }
            | Probe { .. }
            | Detect { .. } => Self::Terminal,
            OpenExec { .. } => Self::Exec,
            OpenGet { .. }
            | OpenPut { .. }
            | ListFiles { .. }
            | WriteFile { .. }
            | RemovePaths { .. }
            | FsLs { .. }
            | StatDir { .. }
            | PathExists { .. } => Self::Files,
            OpenTcp { .. } => Self::Forward,
            Service { .. }
            | AgentLogRead { .. }
            | SetAllowedDirs { .. }
            | SetServerUrl { .. }
            | SetServerUrls { .. }
            | SetLogLevel { .. }
            | SetMaintenance { .. } => Self::Service,
            Update { .. } => Self::Update,
            OpenSsh { .. } => Self::Ssh,
        })
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
