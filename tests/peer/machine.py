"""What a node's commands do. Panes are real; settings are kept in memory, where a test can see and change them."""

import os
import shutil
import threading
from datetime import UTC, datetime

from .crypto import b64
from .pane import Pane
from .shapes import NO_DATA

TAIL_EVENT_BYTES = 196_608


class Refusal(Exception):
    """Becomes a result with `ok: false`."""


def stamp(moment):
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def now():
    return stamp(datetime.now(UTC))


class Machine:
    def __init__(self, emit):
        self.emit = emit
        self.panes = {}
        self.tails = {}  # subId: [pane id, next byte]
        self.maintenance = None
        self.allowed_dirs = []
        self.agent_log = ""
        self._tailing = threading.RLock()

    def power_off(self):
        while self.panes:
            self.panes.popitem()[1].kill()

    def report(self):
        return [self._liveness(pane_id) for pane_id in sorted(self.panes)]

    def _liveness(self, pane_id):
        pane = self.panes.get(pane_id)
        return {"subshellId": pane_id, "alive": bool(pane and pane.alive), "exitCode": pane and pane.exit_code}

    def _live(self, command):
        pane = self.panes.get(command["subshellId"])
        if not (pane and pane.alive):
            raise Refusal(f"can't find session: {command['subshellId']}")
        return pane

    def _follow(self):
        with self._tailing:
            for sub_id, tail in list(self.tails.items()):
                pane = self.panes.get(tail[0])
                while pane and (data := bytes(pane.log[tail[1] : tail[1] + TAIL_EVENT_BYTES])):
                    span = {"fromByte": tail[1], "toByte": tail[1] + len(data), "data_b64": b64(data)}
                    self.emit({"type": "output", "subshellId": tail[0], "subId": sub_id} | span)
                    tail[1] += len(data)

    def _died(self, pane_id):
        if pane := self.panes.get(pane_id):
            self.emit({"type": "exit", "subshellId": pane_id, "exitCode": pane.exit_code, "at": now()})

    def do_launch(self, command):
        if self.maintenance and self.maintenance["on"]:
            self.emit({"type": "maintenance"} | self.maintenance)
            raise Refusal("in maintenance")
        cwd, pane_id = command["cwd"], command["subshellId"]
        if self.allowed_dirs and not any(os.path.commonpath([cwd, root]) == root for root in self.allowed_dirs):
            raise Refusal(f"directory is outside this node's allowed directories: {cwd}")
        binary = shutil.which(command["resolve"]["binaryName"])
        if "@@HARNESS_BINARY@@" in command["argv"] and not binary:
            raise Refusal(f"harness binary missing: {command['harnessId']}")
        argv = [binary if word == "@@HARNESS_BINARY@@" else word for word in command["argv"]]
        env = {"PATH": os.defpath, "TERM": "xterm", "SHELL": "/bin/sh"} | command["subshellEnv"]
        size = command.get("cols", 80), command.get("rows", 24)
        self.panes[pane_id] = Pane(
            argv, cwd, env | command["preset"]["env"], *size, self._follow, lambda: self._died(pane_id)
        )
        return NO_DATA

    def do_terminate(self, command):
        self._live(command)
        return self.do_kill(command)

    def do_kill(self, command):
        if pane := self.panes.pop(command["subshellId"], None):
            pane.kill()
        return NO_DATA

    def do_input(self, command):
        self._live(command).type(command["data"])
        return NO_DATA

    def do_resize(self, command):
        self._live(command).resize(command["cols"], command["rows"])
        return NO_DATA

    def do_capture(self, command):
        return self._live(command).capture()

    def do_pane_size(self, command):
        pane = self.panes.get(command["subshellId"])
        return pane and {"cols": pane.screen.columns, "rows": pane.screen.lines}

    def do_pane_cursor(self, command):
        pane = self.panes.get(command["subshellId"])
        return pane and {"x": pane.screen.cursor.x, "y": pane.screen.cursor.y}

    def do_log_read(self, command):
        pane = self.panes.get(command["subshellId"])
        log = bytes(pane.log) if pane else b""
        data = log[command["fromByte"] :][: command["maxBytes"]]
        return {"bytes_b64": b64(data), "next": min(command["fromByte"], len(log)) + len(data), "size": len(log)}

    def do_tail_start(self, command):
        with self._tailing:
            self.tails[command["subId"]] = [command["subshellId"], command["fromByte"]]
        self._follow()
        return NO_DATA

    def do_tail_stop(self, command):
        with self._tailing:
            self.tails.pop(command["subId"], None)
        return NO_DATA

    def do_probe(self, command):
        return [self._liveness(pane_id) for pane_id in command["subshellIds"]]

    def do_detect(self, command):
        def detect(spec):
            found = shutil.which(spec["binaryName"])
            detail = (
                {"binaryPath": found} if found else {"reason": "not-on-path" if spec["binaryName"] else "no-binary"}
            )
            return {"harnessId": spec["id"], "installed": bool(found)} | detail

        return {"results": [detect(spec) for spec in command["specs"]], "env": {}}

    def do_stat_dir(self, command):
        path = command["path"]
        if not os.path.isdir(path):
            raise Refusal(f"{'ENOTDIR' if os.path.exists(path) else 'ENOENT'}: {path}")
        return {"path": os.path.realpath(path), "isDirectory": True}

    def do_path_exists(self, command):
        return {"exists": os.path.exists(command["path"])}

    def do_remove_paths(self, command):
        return {"removed": 0}  # Logs and pane records are in memory, so every path is a miss.

    def do_set_allowed_dirs(self, command):
        self.allowed_dirs = sorted(command["dirs"])
        return {"dirs": self.allowed_dirs}

    def do_set_maintenance(self, command):
        self.maintenance = {"on": command["on"], "changedAt": command["changedAt"]}
        return NO_DATA

    def do_agent_log_read(self, command):
        log, start = self.agent_log.encode(), command["fromByte"]
        data = log[start:][: command["maxBytes"]]
        beyond = start > len(log)
        return {
            "text": data.decode(),
            "nextByte": 0 if beyond else start + len(data),
            "size": len(log),
            "truncated": beyond,
        }

    def do_service(self, command):
        raise Refusal("not supervised" if command["verb"] == "restart" else "no service definition")

    def do_set_server_url(self, command):
        return command["url"]

    def do_set_log_level(self, command):
        return command["debug"]

    def do_inventory(self, command):
        self.emit({"type": "inventory", "harnesses": [], "ts": now()})
        return NO_DATA

    def do_ping(self, command):
        return "pong"
