"""Commands with many fields, filled in."""

import hashlib
import uuid


def derived_socket(pane_id):
    return "subshell-" + hashlib.sha1(pane_id.encode()).hexdigest()[:12]


def launch(script, cwd, preset_env=None, **changes):
    """The fields of a `launch` that runs `script` in sh, under a new id unless `subshellId` is given."""
    pane_id = changes.get("subshellId", str(uuid.uuid4()))
    return {
        "subshellId": pane_id,
        "socket": derived_socket(pane_id),
        "cwd": str(cwd),
        "harnessId": "shell",
        "subshellName": "a pane",
        "subshellEnv": {},
        "argv": ["@@HARNESS_BINARY@@", "-c", script],
        "resolve": {"binaryName": "sh"},
        "preset": {"name": "default", "env": preset_env or {}, "flags": [], "settings": None, "configIsolation": False},
    } | changes
