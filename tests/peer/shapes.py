"""The shape of every frame in protocol 14.

A shape is a type, a literal, a predicate, `[shape]`, a tuple of alternatives, or a dict whose optional members end in
`?`. As in the protocol, unknown members are ignored and null is not absence.
"""

import re

NO_DATA = object()


def matches(pattern):
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value, re.DOTALL)


def at_least(floor):
    return lambda value: type(value) is int and value >= floor


def string_map(value):
    return isinstance(value, dict) and all(isinstance(member, str) for member in value.values())


def positive_number(value):
    return type(value) in (int, float) and value > 0


def fits(value, shape):
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            fits(value[name], member) if (name := key.removesuffix("?")) in value else key.endswith("?")
            for key, member in shape.items()
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return any(fits(value, choice) for choice in shape)
    if isinstance(shape, type):
        return type(value) is shape
    return bool(shape(value)) if callable(shape) else type(value) is type(shape) and value == shape


def check(value, shape):
    assert fits(value, shape), f"misshapen: {str(value)[:2000]}"
    return value


COUNT, POSITIVE = at_least(0), at_least(1)
FILLED = matches(r".+")
TIME = matches(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z")
UUID = matches(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
UUID4 = matches(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}")
PANE_ID = matches(r"[0-9a-fA-F-]{1,64}")
LINK_KEY = matches(r"[A-Za-z0-9_-]{43}")
BASE64 = matches(r"(?:[A-Za-z0-9+/]{4})*+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
OS = ("linux", "darwin", "unknown")
PANE = {"subshellId": PANE_ID}
MAINTENANCE = {"on": bool, "changedAt": str}
REASON = ("not-on-path", "override-invalid", "no-binary")

ENROLL_REQUEST = {
    "setupKey": matches(r".{8,128}"),
    "name": str,
    "os": OS,
    "arch": matches(r".{1,64}"),
    "hostname": matches(r".{1,128}"),
    "agentVersion": matches(r".{1,32}"),
    "publicKey": matches(r".{16,2048}"),
    "encryptPublicKey?": LINK_KEY,
}
ENROLL_RESPONSE = {
    "nodeId": UUID,
    "nodeKey": matches(r"subshell_.+"),
    "controlPublicKey": str,
    "controlEncryptPublicKey": LINK_KEY,
    "wsUrl": matches(r"wss?://.+/ws/node"),
}
HTTP_ERROR = {"errId": str, "code": str, "message": FILLED, "statusCode": int}

CLAIMS = {"iss": "subshell-control", "aud": (str, [str]), "jti": UUID4, "iat": int, "exp": int, "seq": POSITIVE}

PRESET = {
    "name": str,
    "env": string_map,
    "flags": [str],
    "settings": (dict, None),
    "configIsolation": bool,
    "description?": (str, None),
    "restartOnExit?": bool,
}
LAUNCH = PANE | {
    "socket": str,
    "cwd": str,
    "harnessId": str,
    "subshellName": str,
    "subshellEnv": string_map,
    "argv": [str],
    "resolve": {"binaryName": str, "envOverride?": str, "knownPaths?": [str]},
    "preset": PRESET,
    "mcp?": {"path": str, "fileContent": str, "args?": [str], "env?": string_map},
    "harnessSession?": {"id": str, "mode": ("start", "resume")},
    "cols?": POSITIVE,
    "rows?": POSITIVE,
    "bestEffortLog?": bool,
}
LIVENESS = {"subshellId": str, "alive": bool, "exitCode": (int, None)}
DETECTED = {"harnessId": str, "installed": bool, "binaryPath?": str, "reason?": REASON}
WINDOW = {"fromByte": COUNT, "maxBytes": POSITIVE}

# type: (fields, the `data` of a successful result)
COMMANDS = {
    "launch": (LAUNCH, NO_DATA),
    "terminate": (PANE, NO_DATA),
    "kill": (PANE, NO_DATA),
    "prompt_deliver": (
        PANE | {"text": str, "settleTimeoutMs": positive_number, "pollMs": positive_number},
        {"promptDelivered": bool},
    ),
    "input": (PANE | {"data": str}, NO_DATA),
    "resize": (PANE | {"cols": POSITIVE, "rows": POSITIVE}, NO_DATA),
    "capture": (PANE | {"lines?": POSITIVE}, str),
    "pane_size": (PANE, ({"cols": POSITIVE, "rows": POSITIVE}, None)),
    "pane_cursor": (PANE, ({"x": COUNT, "y": COUNT}, None)),
    "log_read": (PANE | WINDOW, {"bytes_b64": BASE64, "next": COUNT, "size": COUNT}),
    "tail_start": (PANE | {"subId": str, "fromByte": COUNT}, NO_DATA),
    "tail_stop": ({"subId": str}, NO_DATA),
    "stat_dir": ({"path": str}, {"path": str, "isDirectory": True}),
    "path_exists": ({"path": str}, {"exists": bool}),
    "fs_ls": (
        {"path": str},
        {"path": str, "parent": (str, None), "entries": [{"name": str, "path": str, "kind": "dir"}], "truncated": bool},
    ),
    "write_file": ({"path": str, "chunk_b64": BASE64, "chunk": COUNT, "eof": bool}, {"path": str, "received": COUNT}),
    "remove_paths": ({"paths": [str]}, {"removed": COUNT}),
    "set_allowed_dirs": ({"dirs": [str]}, {"dirs": [str]}),
    "service": ({"verb": ("start", "stop", "restart", "install", "uninstall"), "force?": bool}, (str, NO_DATA)),
    "agent_log_read": (WINDOW, {"text": str, "nextByte": COUNT, "size": COUNT, "truncated": bool}),
    "set_server_url": ({"url": FILLED}, str),
    "set_log_level": ({"debug": bool}, bool),
    "set_maintenance": (MAINTENANCE, NO_DATA),
    "update": (
        {
            "version": FILLED,
            "url": FILLED,
            "sha256": FILLED,
            "force?": bool,
            "manifest?": FILLED,
            "manifestSig?": FILLED,
        },
        NO_DATA,
    ),
    "probe": ({"subshellIds": [PANE_ID]}, [LIVENESS | {"title?": str, "command?": str, "capture?": str}]),
    "detect": (
        {"specs": [{"id": str, "binaryName": str, "envOverride": str, "knownPaths": [str]}], "envNames": [str]},
        {"results": [DETECTED | {"rawVersion?": str}], "env": string_map},
    ),
    "inventory": ({}, NO_DATA),
    "ping": ({}, "pong"),
}

RUNTIME = {
    "startedAt": TIME,
    "configPath": str,
    "agentLogPath": str,
    "binaryPath": str,
    "supervised": bool,
    "logPath": (str, None),
    "logHint": (str, None),
    "tmuxPath": (str, None),
    "logging": {"debug": bool, "source": ("process env", "setting", "default")},
    "service": {
        "manager": ("launchd", "systemd", None),
        "installed": bool,
        "state": str,
        "definitionPath": (str, None),
        "pid": (int, None),
        "enabled": (bool, None),
        "linger": (bool, None),
        "paneSafety": ("keeps", "kills", "unknown"),
    },
}
EVENTS = {
    "ready": {
        "agentVersion": str,
        "protocolVersion": int,
        "os": OS,
        "arch": str,
        "hostname": str,
        "dataDir": str,
        "capabilities": [str],
        "selfInvoke?": {"command": str, "args": [str]},
        "homeDir?": str,
        "runtime?": RUNTIME,
        "maintenance?": MAINTENANCE,
    },
    "subshells_report": {"subshells": [LIVENESS]},
    "inventory": {"harnesses": [DETECTED], "ts": TIME},
    "heartbeat": {"ts": TIME},
    "result": ({"ref": str, "ok": True}, {"ref": str, "ok": False, "error": str}),
    "output": PANE | {"subId": str, "fromByte": COUNT, "toByte": COUNT, "data_b64": BASE64},
    "exit": PANE | {"exitCode": (int, None), "at": TIME},
    "maintenance": MAINTENANCE,
    "error": {"code": "verify", "message": ("signature", "claims", "replay", "seq", "malformed")},
}
