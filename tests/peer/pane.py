"""A program on a real pty, with the log and the screen that a node's pane commands read."""

import contextlib
import fcntl
import os
import struct
import subprocess
import termios
import threading

import pyte


class Pane:
    def __init__(self, argv, cwd, env, cols, rows, on_output, on_exit):
        self.log = bytearray()
        self.screen = pyte.Screen(cols, rows)
        self.exit_code = None
        self.lock = threading.RLock()
        self._master, slave = os.openpty()
        self.resize(cols, rows)
        streams = {"stdin": slave, "stdout": slave, "stderr": slave}
        self._process = subprocess.Popen(["setsid", "--ctty", *argv], cwd=cwd, env=env, **streams)
        os.close(slave)
        threading.Thread(target=self._pump, args=(on_output, on_exit), daemon=True).start()

    @property
    def alive(self):
        return self.exit_code is None

    def type(self, text):
        os.write(self._master, text.encode())

    def resize(self, cols, rows):
        with self.lock:
            self.screen.resize(rows, cols)
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def capture(self):
        with self.lock:
            return "".join(line.rstrip() + "\n" for line in self.screen.display)

    def kill(self):
        self._process.kill()

    def _pump(self, on_output, on_exit):
        parser = pyte.ByteStream(self.screen)
        with contextlib.suppress(OSError):  # EIO: the program has closed its end.
            while data := os.read(self._master, 1 << 16):
                with self.lock:
                    self.log += data
                    parser.feed(data)
                on_output()
        status = self._process.wait()
        self.exit_code = status if status >= 0 else 128 - status
        os.close(self._master)
        on_exit()
