"""A router under qemu-system: Debian's MIPS kernel on a 24Kc, 64 MB of RAM, BusyBox, and the clock at 2000."""

import os
import select
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from . import debian
from .network import Network
from .user import dist_agent

HERE = Path(__file__).parent
MB = 1 << 20
NETWORK_MODULES = ["virtio", "virtio_ring", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci"]
NETWORK_MODULES += ["failover", "net_failover", "virtio_net", "virtio-rng"]
FLASH_MODULES = ["phram", "jffs2", "overlay"]
SYSTEMD = """systemd libsystemd-shared libc6 libacl1 libaudit1 libblkid1 libcap-ng0 libcap2 libcrypt1 libgcc-s1
    libgcrypt20 libgpg-error0 libip4tc2 libkmod2 liblz4-1 liblzma5 libmount1 libpam0g libpcre2-8-0 libseccomp2
    libselinux1 libssl3 libzstd1 libatomic1 libapparmor1""".split()  # noqa: SIM905
# The flash chip is a window of the machine's memory that the kernel leaves alone and a file backs, so that a power
# cut keeps exactly the bytes that had been written.
FLASH_AT, FLASH_SIZE = 40 * MB, 2 * MB
END = "@@end"


class Board:
    """Use it in a `with`, which boots it. /tmp and /var are RAM, as on OpenWrt.

    ports     ports of this machine's loopback that the board reaches at HOST
    agent     whether /usr/bin/limpet-agent is in the image
    files     more for the image: {path: bytes, text or Path}; all are executable
    packages  Debian mipsel packages for the image, libraries included: dependencies are not followed
    flash     makes the image read-only, beneath 2 MB of JFFS2 that outlives `cut_power`
    init      "openwrt" adds the stand-ins for rc.common, procd and uci in openwrt/; "systemd" boots Debian's, in 128 MB
    """

    def __init__(self, directory, *, ports=(), agent=True, files=None, packages=(), flash=False, init=None):
        self.directory = Path(directory, "board")
        self.mac = "52:54:00:12:34:56"
        self._flash = flash
        self._megabytes = "128" if init == "systemd" else "64"
        self._qemu = None
        self._kernel = debian.unpacked("linux-image-4kc-malta")
        files = dict(files or {})
        if agent:
            files.setdefault("/usr/bin/limpet-agent", dist_agent("mipsel-unknown-linux-musl"))
        packages = ["busybox-static", *packages, *(SYSTEMD if init == "systemd" else [])]
        self._write_image(files, packages, ["rootfs", init] if init else ["rootfs"])
        if flash:
            with open(self.directory / "memory", "wb") as memory:
                memory.seek(FLASH_AT)
                memory.write(b"\xff" * FLASH_SIZE)
                memory.truncate(64 * MB)
        self.network = Network()
        for port in ports:
            self.network.expose(port)

    def _write_image(self, files, packages, layers):
        image = self.directory / "image"
        rom = image / "rom"
        for package in packages:
            unneeded = shutil.ignore_patterns("share", "gconv", "*.wants", "*-generators")
            shutil.copytree(debian.unpacked(package), rom, symlinks=True, ignore=unneeded, dirs_exist_ok=True)
        for layer in layers:
            shutil.copytree(HERE / layer, rom, dirs_exist_ok=True)
        for name in ["dev", "proc", "sys", "tmp", "rom", "root", "usr/bin", "usr/sbin", "lib/modules"]:
            (rom / name).mkdir(parents=True, exist_ok=True)
        shutil.rmtree(rom / "var", ignore_errors=True)
        (rom / "var").symlink_to("tmp")
        for name, content in files.items():
            path = rom / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            content = content.read_bytes() if isinstance(content, Path) else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            path.chmod(0o755)
        modules = {path.stem: path for path in self._kernel.glob("lib/modules/**/*.ko")}
        for order, name in enumerate(NETWORK_MODULES + FLASH_MODULES * self._flash):
            shutil.copy(modules[name], rom / f"lib/modules/{order:02}-{name}.ko")
        shutil.copy(HERE / "init", image)
        subprocess.run("find . | cpio --quiet -o -H newc -R 0:0 >../initramfs", shell=True, cwd=image, check=True)

    def __enter__(self):
        try:
            self.boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.cut_power()
        self.network.close()

    def boot(self):
        options = "console=ttyS0 loglevel=1 panic=-1 nokaslr cryptomgr.notests"
        command = ["qemu-system-mipsel", "-M", "malta", "-cpu", "24Kc", "-m", self._megabytes]
        command += ["-rtc", "base=2000-01-01", "-no-reboot"]
        command += ["-nodefaults", "-display", "none", "-serial", "stdio", "-device", "virtio-rng-pci"]
        command += ["-netdev", "tap,id=wan,ifname=tap0,script=no,downscript=no"]
        command += ["-device", f"virtio-net-pci,netdev=wan,romfile=,mac={self.mac}"]
        command += ["-kernel", debian.kernel_elf(), "-initrd", self.directory / "initramfs"]
        if self._flash:
            backing = f"memory-backend-file,id=ram,size=64M,share=on,mem-path={self.directory / 'memory'}"
            command += ["-object", backing, "-machine", "memory-backend=ram"]
            options += f" memmap={FLASH_SIZE}${FLASH_AT}"
            options += f" FLASH={FLASH_AT},{FLASH_SIZE},64ki"
        command = [*self.network.prefix, *command, "-append", options]
        self._qemu = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        # The kernel waits to catch a tick of the clock chip, which it can miss many times on a busy machine.
        self._read_result(300)

    def cut_power(self):
        if self._qemu:
            self._qemu.kill()
            self._qemu.communicate()
            self._qemu = None

    def flash(self):
        """The chip's bytes, at this instant."""
        with open(self.directory / "memory", "rb") as memory:
            return os.pread(memory.fileno(), FLASH_SIZE, FLASH_AT)

    def run(self, command, timeout=60):
        """Runs one line at the serial console, as root. Returns its status, and its output and errors together."""
        assert "\n" not in command and len(command) < 3000, "the console takes one short line"
        self._qemu.stdin.write(f"{command}\n".encode())
        return self._read_result(timeout)

    def sh(self, command, timeout=60):
        """Like `run`, for a command that must succeed. Returns its output."""
        status, output = self.run(command, timeout)
        assert status == 0, f"`{command}` exited {status} on the board:\n{output}"
        return output

    def start_agent(self, *arguments):
        """Starts `limpet-agent run` in the background. It logs to /tmp/agent.log. Returns its process id."""
        return int(self.sh(f"setsid limpet-agent run {shlex.join(arguments)} >>/tmp/agent.log 2>&1 & echo $!"))

    def _read_result(self, timeout):
        deadline = time.monotonic() + timeout
        text = b""
        while END.encode() not in text or not text.endswith(b"\n"):
            ready, _, _ = select.select([self._qemu.stdout], [], [], max(0, deadline - time.monotonic()))
            chunk = ready and self._qemu.stdout.read(65536)
            assert chunk, f"the board's console fell silent after:\n{text.decode(errors='replace')}"
            text += chunk
        output, _, status = text.decode(errors="replace").replace("\r\n", "\n").rpartition(END)
        return int(status), output
