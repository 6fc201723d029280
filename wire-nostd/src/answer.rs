//! The `data` of each command's result. A node's answer is parsed like any other untrusted input.

use crate::json::{List, Map, Nullable, Text};

json_struct! {
    pub struct PromptDelivered {
        delivered "promptDelivered": bool,
    }

    /// Zero-based, in the viewport.
    pub struct Cursor {
        x "x": u16,
        y "y": u16,
    }

    pub struct LogSlice<'a> {
        base64 "bytes_b64": Text<'a>,
        next "next": u64,
        size "size": u64,
    }

    pub struct DirStat<'a> {
        path "path": Text<'a>,
        is_directory "isDirectory": bool,
    }

    pub struct Existence {
        exists "exists": bool,
    }

    /// Answers `fs_ls`, and `list_files`, which adds files and the optional members.
    pub struct Listing<'a> {
        path "path": Text<'a>,
        parent "parent": Nullable<Text<'a>>,
        entries "entries": List<'a, Entry<'a>>,
        truncated "truncated": bool,
    }

    pub struct Entry<'a> {
        name "name": Text<'a>,
        path "path": Text<'a>,
        kind "kind": Text<'a>,
        size "size": Option<u64>,
        mode "mode": Option<u32>,
        modified "modified": Option<i64>,
    }

    pub struct Written<'a> {
        path "path": Text<'a>,
        received "received": u64,
    }

    pub struct Removed {
        removed "removed": u32,
    }

    pub struct AllowedDirs<'a> {
        dirs "dirs": List<'a, Text<'a>>,
    }

    pub struct AgentLog<'a> {
        text "text": Text<'a>,
        next "nextByte": u64,
        size "size": u64,
        truncated "truncated": bool,
    }

    pub struct Detection<'a> {
        results "results": List<'a, Detected<'a>>,
        env "env": Map<'a>,
    }

    pub struct Detected<'a> {
        id "harnessId": Text<'a>,
        installed "installed": bool,
        path "binaryPath": Option<Text<'a>>,
        version "rawVersion": Option<Text<'a>>,
        reason "reason": Option<Text<'a>>,
    }
}
