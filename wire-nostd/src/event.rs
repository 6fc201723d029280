//! What a node tells its plane.

use core::fmt::{self, Write};

use crate::json::{FromJson, Lenient, List, Nullable, Object, Text, ToJson, Value};

json_enum! {
    /// Every event but `ready`, which has its own place in a link's life.
    pub enum Event<'a> by "type" {
        SubshellsReport "subshells_report" { panes "subshells": List<'a, PaneReport<'a>> },
        Inventory "inventory" { harnesses "harnesses": List<'a, Harness<'a>>, at "ts": Text<'a> },
        Heartbeat "heartbeat" { at "ts": Text<'a> },
        Result "result" {
            reference "ref": Text<'a>,
            ok "ok": bool,
            data "data": Option<Value<'a>>,
            error "error": Option<Text<'a>>,
        },
        Output "output" {
            id "subshellId": Text<'a>,
            sub_id "subId": Text<'a>,
            from "fromByte": u64,
            to "toByte": u64,
            base64 "data_b64": Text<'a>,
        },
        Exit "exit" { id "subshellId": Text<'a>, code "exitCode": Nullable<i32>, at "at": Text<'a> },
        Maintenance "maintenance" { on "on": bool, changed_at "changedAt": Text<'a> },
        Error "error" { code "code": Text<'a>, message "message": Text<'a> },
    }
}

json_struct! {
    pub struct Ready<'a> {
        kind "type": ReadyTag,
        /// A node that cannot say is held at the first gate, not ignored.
        agent_version "agentVersion": Option<Text<'a>>,
        protocol_version "protocolVersion": i64,
        os "os": Text<'a>,
        arch "arch": Text<'a>,
        hostname "hostname": Text<'a>,
        data_dir "dataDir": Text<'a>,
        capabilities "capabilities": List<'a, Text<'a>>,
        self_invoke "selfInvoke": Option<SelfInvoke<'a>>,
        home_dir "homeDir": Option<Text<'a>>,
        runtime "runtime": Lenient<Runtime<'a>>,
        maintenance "maintenance": Lenient<Maintenance<'a>>,
        board "board": Lenient<Board<'a>>,
    }

    pub struct SelfInvoke<'a> {
        command "command": Text<'a>,
        args "args": List<'a, Text<'a>>,
    }

    pub struct Maintenance<'a> {
        on "on": bool,
        changed_at "changedAt": Text<'a>,
    }

    /// What a `limpet/1` node adds to `ready`.
    pub struct Board<'a> {
        model "model": Text<'a>,
        firmware "firmware": Text<'a>,
        /// The Rust target that the agent was built for.
        target "target": Text<'a>,
        boot_id "bootId": Text<'a>,
        /// Random for each run of the agent, which is how clones are told apart.
        instance "instance": u64,
        policy "policy": List<'a, Text<'a>>,
        urls "urls": List<'a, Text<'a>>,
        update "update": Option<crate::release::Report<'a>>,
    }

    pub struct Runtime<'a> {
        started_at "startedAt": Text<'a>,
        config_path "configPath": Text<'a>,
        agent_log_path "agentLogPath": Text<'a>,
        binary_path "binaryPath": Text<'a>,
        supervised "supervised": bool,
        log_path "logPath": Nullable<Text<'a>>,
        log_hint "logHint": Nullable<Text<'a>>,
        tmux_path "tmuxPath": Nullable<Text<'a>>,
        logging "logging": Lenient<Logging<'a>>,
        service "service": Service<'a>,
    }

    pub struct Logging<'a> {
        debug "debug": bool,
        source "source": Text<'a>,
    }

    pub struct Service<'a> {
        manager "manager": Nullable<Text<'a>>,
        installed "installed": bool,
        state "state": Text<'a>,
        definition_path "definitionPath": Nullable<Text<'a>>,
        pid "pid": Nullable<u32>,
        enabled "enabled": Nullable<bool>,
        linger "linger": Nullable<bool>,
        pane_safety "paneSafety": Text<'a>,
    }

    /// One pane in `subshells_report`, and in the answer to `probe`, which adds the optional members.
    pub struct PaneReport<'a> {
        id "subshellId": Text<'a>,
        alive "alive": bool,
        exit_code "exitCode": Nullable<i32>,
        title "title": Option<Text<'a>>,
        command "command": Option<Text<'a>>,
        capture "capture": Option<Text<'a>>,
    }

    pub struct Harness<'a> {
        id "harnessId": Text<'a>,
        installed "installed": bool,
    }
}

impl Runtime<'_> {
    /// The rules that the members' types do not express: a bad `logging` falls back, and a bad `paneSafety` spoils all.
    pub fn checked(self) -> Option<Self> {
        let is_one_of = |text: Text<'_>, known: [&str; 3]| known.iter().any(|word| text == *word);
        let logging = self.logging.0.filter(|logging| is_one_of(logging.source, ["process env", "setting", "default"]));
        let logging = Lenient(logging.or(Some(Logging { debug: false, source: "default".into() })));
        is_one_of(self.service.pane_safety, ["keeps", "kills", "unknown"]).then_some(Self { logging, ..self })
    }
}

/// The `"type": "ready"` member.
#[derive(Clone, Copy)]
pub struct ReadyTag;

impl FromJson<'_> for ReadyTag {
    fn from_json(value: Value<'_>) -> Option<Self> {
        (Text::from_json(value)? == "ready").then_some(Self)
    }
}

impl ToJson for ReadyTag {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        "ready".write(out)
    }
}

/// Writes a `result` event whose data is not yet text.
pub struct Answer<'a> {
    pub reference: Text<'a>,
    pub outcome: Result<Option<&'a dyn ToJson>, &'a str>,
}

impl ToJson for Answer<'_> {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        let last: (&str, &dyn ToJson) = match &self.outcome {
            Ok(Some(data)) => ("data", *data),
            Ok(None) => ("data", &None::<bool>),
            Err(error) => ("error", error),
        };
        Object(&[("type", &"result"), ("ref", &self.reference), ("ok", &self.outcome.is_ok()), last]).write(out)
    }
}
