"""An operator's terminal window, with a client running in it."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time
from typing import Self

from sandbox import PROMPT, Argv


class Terminal:
    """Opens at the remote shell's first prompt, and leaves that shell when its `with` block ends."""

    def __init__(self, argv: Argv) -> None:
        self._pty, inside = os.openpty()
        fcntl.ioctl(inside, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        started = time.perf_counter()
        self._client = subprocess.Popen(argv, stdin=inside, stdout=inside, stderr=inside, start_new_session=True)
        os.close(inside)
        self.expect(PROMPT.strip())
        self.seconds_to_prompt = time.perf_counter() - started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self._client.kill()
        else:
            self.type(b"\nexit\n")
        self._client.wait(60)
        os.close(self._pty)

    def type(self, keys: bytes) -> None:
        os.write(self._pty, keys)

    def expect(self, text: bytes) -> int:
        """Reads until `text` shows, and returns how many bytes that took."""
        total, recent = 0, b""
        while text not in recent:
            if not select.select([self._pty], [], [], 60)[0]:
                raise TimeoutError(f"no {text!r} after {recent[-200:]!r}")
            try:
                chunk = os.read(self._pty, 1 << 16)
            except OSError as error:
                raise RuntimeError(f"the client ended after {recent[-200:]!r}") from error
            total, recent = total + len(chunk), recent[-200:] + chunk
        return total

    def echo_seconds(self, keys: int, pause: float) -> list[float]:
        """Types a comment, one key at a time."""
        self.type(b"#")
        self.expect(b"#")
        times = []
        for _ in range(keys):
            time.sleep(pause)
            started = time.perf_counter()
            self.type(b"z")
            self.expect(b"z")
            times.append(time.perf_counter() - started)
        return times
