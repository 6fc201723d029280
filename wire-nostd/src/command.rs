//! What a plane may ask of a node.

use crate::json::{List, Map, Nullable, Positive, RoundedUp, Text, Value};
use crate::kx::Key;
use crate::stream::{Priority, StreamId};

/// An element of a launch's `argv` that the node replaces with the program's path.
pub const BINARY_PLACEHOLDER: &str = "@@HARNESS_BINARY@@";

/// The result error for a well-signed command of a type that the node does not know.
pub const UNSUPPORTED: &str = "unsupported";

json_enum! {
    pub enum Command<'a> by "type" {
        Launch "launch" {
            id "subshellId": Text<'a>,
            socket "socket": Text<'a>,
            cwd "cwd": Text<'a>,
            harness_id "harnessId": Text<'a>,
            name "subshellName": Text<'a>,
            env "subshellEnv": Map<'a>,
            argv "argv": List<'a, Text<'a>>,
            resolve "resolve": Resolve<'a>,
            preset "preset": Preset<'a>,
            mcp "mcp": Option<Mcp<'a>>,
            session "harnessSession": Option<HarnessSession<'a>>,
            cols "cols": Option<Positive>,
            rows "rows": Option<Positive>,
            best_effort_log "bestEffortLog": Option<bool>,
        },
        Terminate "terminate" { id "subshellId": Text<'a> },
        Kill "kill" { id "subshellId": Text<'a> },
        PromptDeliver "prompt_deliver" {
            id "subshellId": Text<'a>,
            text "text": Text<'a>,
            settle_ms "settleTimeoutMs": RoundedUp,
            poll_ms "pollMs": RoundedUp,
        },
        Input "input" { id "subshellId": Text<'a>, data "data": Text<'a> },
        Resize "resize" { id "subshellId": Text<'a>, cols "cols": Positive, rows "rows": Positive },
        Capture "capture" { id "subshellId": Text<'a>, lines "lines": Option<Positive> },
        PaneSize "pane_size" { id "subshellId": Text<'a> },
        PaneCursor "pane_cursor" { id "subshellId": Text<'a> },
        LogRead "log_read" { id "subshellId": Text<'a>, from "fromByte": u64, most "maxBytes": Positive },
        TailStart "tail_start" { id "subshellId": Text<'a>, sub_id "subId": Text<'a>, from "fromByte": u64 },
        TailStop "tail_stop" { sub_id "subId": Text<'a> },
        StatDir "stat_dir" { path "path": Text<'a> },
        PathExists "path_exists" { path "path": Text<'a> },
        FsLs "fs_ls" { path "path": Text<'a> },
        WriteFile "write_file" {
            path "path": Text<'a>,
            base64 "chunk_b64": Text<'a>,
            chunk "chunk": u64,
            eof "eof": bool,
        },
        RemovePaths "remove_paths" { paths "paths": List<'a, Text<'a>> },
        SetAllowedDirs "set_allowed_dirs" { dirs "dirs": List<'a, Text<'a>> },
        Service "service" { verb "verb": Text<'a>, force "force": Option<bool> },
        AgentLogRead "agent_log_read" { from "fromByte": u64, most "maxBytes": Positive },
        SetServerUrl "set_server_url" { url "url": Text<'a> },
        SetLogLevel "set_log_level" { debug "debug": bool },
        SetMaintenance "set_maintenance" { on "on": bool, changed_at "changedAt": Text<'a> },
        /// Frozen: every later plane must be able to rescue every earlier node with it.
        Update "update" {
            version "version": Text<'a>,
            url "url": Text<'a>,
            sha256 "sha256": Text<'a>,
            force "force": Option<bool>,
            manifest "manifest": Option<Text<'a>>,
            signature "manifestSig": Option<Text<'a>>,
        },
        Probe "probe" { ids "subshellIds": List<'a, Text<'a>> },
        Detect "detect" { specs "specs": List<'a, DetectSpec<'a>>, env_names "envNames": List<'a, Text<'a>> },
        Inventory "inventory" {},
        Ping "ping" {},

        /// `limpet/1` from here on. Frozen, like `update`.
        Rekey "rekey" { node_ephemeral "nodeEph": Key, plane_ephemeral "planeEph": Key },
        RotateKey "rotate_key" { node_key "nodeKey": Text<'a> },
        SetServerUrls "set_server_urls" { urls "urls": List<'a, Text<'a>> },
        OpenPane "open_pane" { stream "stream": StreamId, id "subshellId": Text<'a> },
        OpenExec "open_exec" {
            stream "stream": StreamId,
            argv "argv": List<'a, Text<'a>>,
            timeout_ms "timeoutMs": Option<Positive>,
            detach "detach": Option<bool>,
            undo "undo": Option<Undo<'a>>,
        },
        OpenGet "open_get" { stream "stream": StreamId, path "path": Text<'a>, recursive "recursive": bool },
        /// A repeated `transfer` resumes.
        OpenPut "open_put" { stream "stream": StreamId, path "path": Text<'a>, transfer "transfer": u64 },
        OpenTcp "open_tcp" { stream "stream": StreamId, host "host": Text<'a>, port "port": u16 },
        OpenSsh "open_ssh" { stream "stream": StreamId, request "request": Text<'a> },
        ListFiles "list_files" { path "path": Text<'a> },
    }
}

json_struct! {
    /// How a node finds a program.
    pub struct Resolve<'a> {
        binary_name "binaryName": Text<'a>,
        env_override "envOverride": Option<Text<'a>>,
        known_paths "knownPaths": Option<List<'a, Text<'a>>>,
    }

    pub struct Preset<'a> {
        name "name": Text<'a>,
        env "env": Map<'a>,
        flags "flags": List<'a, Text<'a>>,
        settings "settings": Nullable<Value<'a>>,
        config_isolation "configIsolation": bool,
        description "description": Option<Nullable<Text<'a>>>,
        restart_on_exit "restartOnExit": Option<bool>,
    }

    pub struct Mcp<'a> {
        path "path": Text<'a>,
        content "fileContent": Text<'a>,
        args "args": Option<List<'a, Text<'a>>>,
        env "env": Option<Map<'a>>,
    }

    pub struct HarnessSession<'a> {
        id "id": Text<'a>,
        mode "mode": Text<'a>,
    }

    pub struct DetectSpec<'a> {
        id "id": Text<'a>,
        binary_name "binaryName": Text<'a>,
        env_override "envOverride": Text<'a>,
        known_paths "knownPaths": List<'a, Text<'a>>,
    }

    /// What the board runs by itself unless a fresh link succeeds within `afterMs` of the command's start.
    pub struct Undo<'a> {
        argv "argv": List<'a, Text<'a>>,
        after_ms "afterMs": Positive,
    }
}

impl Command<'_> {
    /// The rules that the members' types do not express.
    pub fn is_well_formed(&self) -> bool {
        match *self {
            Self::Launch { preset, session, .. } => {
                preset.settings.0.is_none_or(|settings| settings.members().is_some())
                    && session.is_none_or(|session| session.mode == "start" || session.mode == "resume")
            }
            Self::WriteFile { base64, .. } => is_base64(base64),
            Self::Service { verb, .. } => {
                ["start", "stop", "restart", "install", "uninstall"].iter().any(|v| verb == *v)
            }
            Self::SetServerUrl { url } => !url.is_empty(),
            Self::Update { version, url, sha256, manifest, signature, .. } => {
                [Some(version), Some(url), Some(sha256), manifest, signature].iter().flatten().all(|t| !t.is_empty())
                    && manifest.is_none_or(is_base64)
            }
            _ => true,
        }
    }

    /// Whether only `limpet/1` peers know this command.
    pub fn is_extension(&self) -> bool {
        let keyed = matches!(self, Self::Rekey { .. } | Self::RotateKey { .. });
        keyed || matches!(self, Self::SetServerUrls { .. } | Self::ListFiles { .. }) || self.stream().is_some()
    }

    /// The stream that this command opens.
    pub fn stream(&self) -> Option<(StreamId, Priority)> {
        match *self {
            Self::OpenPane { stream, .. } | Self::OpenSsh { stream, .. } => Some((stream, Priority::Interactive)),
            Self::OpenExec { stream, .. }
            | Self::OpenGet { stream, .. }
            | Self::OpenPut { stream, .. }
            | Self::OpenTcp { stream, .. } => Some((stream, Priority::Bulk)),
            _ => None,
        }
    }

    /// How long the plane waits for the result.
    pub fn deadline_ms(&self) -> u64 {
        match self {
            Self::Update { .. } => 300_000,
            Self::Launch { .. } => 60_000,
            Self::WriteFile { .. } | Self::SetServerUrls { .. } => 30_000,
            Self::PromptDeliver { settle_ms, .. } => settle_ms.0.saturating_add(30_000),
            _ => 10_000,
        }
    }
}

/// Whether a pane id is safe to put in a path.
pub fn is_pane_id(id: &str) -> bool {
    (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

/// Standard base64, padded, with no white space.
pub fn is_base64(text: Text<'_>) -> bool {
    let (mut length, mut padding) = (0usize, 0);
    let legal = text.chars().all(|letter| {
        length += 1;
        padding += usize::from(letter == '=');
        letter == '=' || (padding == 0 && (letter.is_ascii_alphanumeric() || letter == '+' || letter == '/'))
    });
    legal && length.is_multiple_of(4) && padding <= 2
}
