"""The product's agent, enrolled at the peer's plane."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import AGENT, end_listeners

from .link import PATIENCE
from .plane import Plane


@contextmanager
def linked(*options, env=None, join=False):
    """A board whose `link` to a plane of its own is established."""
    with Plane() as plane, Board(plane, env) as board:
        board.join() if join else board.enroll(*options)
        board.restart()
        yield board


class Board:
    def __init__(self, plane, env=None):
        self.plane = plane
        # Short, because tmux's sockets go inside.
        self._root = Path(tempfile.mkdtemp(prefix="limpet-"))
        self.home, self.run_dir = self._root / "home", self._root / "run"
        self.config_path, self.data_dir = self.home / "config.json", self.run_dir / "data"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self._root)} | (env or {})
        self.env |= {"LIMPET_AGENT_HOME": str(self.home), "LIMPET_AGENT_RUN_DIR": str(self.run_dir)}
        self.link = self.process = None
        self._rekeys, self._spawned = False, []
        self._log = self._root / "stderr"
        self._log.touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._spawned:
            process.kill()
            process.wait()
        end_listeners(self.run_dir)
        print(self.log())
        shutil.rmtree(self._root, ignore_errors=True)

    def cli(self, *words, status=0):
        """Runs a verb, and returns all that it printed."""
        done = subprocess.run([AGENT, *words], env=self.env, capture_output=True, text=True, timeout=60, check=False)
        assert done.returncode == status, done
        return done.stdout + done.stderr

    def spawn(self, *words):
        with self._log.open("a") as log:
            self._spawned.append(subprocess.Popen([AGENT, *words], env=self.env, stdout=log, stderr=log))
        return self._spawned[-1]

    def enroll(self, *options, status=0):
        return self.cli("enroll", "--server", self.plane.url, "--key", self.plane.setup_key, *options, status=status)

    def join(self, status=0):
        self._rekeys = True
        return self.cli("enroll", self.plane.join_string(), status=status)

    def start(self):
        self.process = self.spawn("run")

    def exit_status(self):
        return self.process.wait(PATIENCE)

    def stop(self):
        self.process.terminate()
        self.exit_status()

    def accept(self):
        self.link = self.plane.accept(self._rekeys)
        return self.link

    def restart(self):
        if self.process:
            self.stop()
        self.start()
        return self.accept()

    def start_without(self, *members):
        self.stop()
        kept = {name: value for name, value in self.config().items() if name not in members}
        self.config_path.write_text(json.dumps(kept))
        self.start()

    def relink(self):
        self.link.drop()
        return self.accept()

    def redialed(self):
        """Drops the link, and returns the next socket before its handshake."""
        self.link.drop()
        return self.plane.socket()

    def config(self):
        return json.loads(self.config_path.read_text())

    def stored_files(self):
        return [path for path in self.home.rglob("*") if path.is_file()]

    def log(self):
        return self._log.read_text()
