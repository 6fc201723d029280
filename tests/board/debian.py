"""Debian's mipsel packages, fetched once with apt and unpacked under .tools/."""

import fcntl
import lzma
import struct
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = (ROOT / ".tools").resolve() / "mipsel"
APT_OPTIONS = [
    "-oAPT::Architecture=mipsel",
    "-oAPT::Architectures=mipsel",
    f"-oDir::State::Lists={CACHE}/apt/lists",
    f"-oDir::Cache={CACHE}/apt/cache",
    "-oDir::State::status=/dev/null",
    "-oDebug::NoLocking=1",
]


def _apt(tool, *arguments, cwd=None):
    done = subprocess.run([tool, *APT_OPTIONS, *arguments], check=False, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, f"{tool} {' '.join(arguments)} failed; is this Debian 12?\n{done.stderr}"
    return done.stdout


def unpacked(package):
    """The folder that holds one package's files. Dependencies are not fetched."""
    (CACHE / "apt/lists/partial").mkdir(parents=True, exist_ok=True)
    (CACHE / "apt/cache/archives/partial").mkdir(parents=True, exist_ok=True)
    tree = CACHE / package
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if tree.exists():
            return tree
        _apt("apt-get", "update")
        if package == "linux-image-4kc-malta":  # an empty package that names the current kernel
            package = _apt("apt-cache", "depends", "--important", package).split()[-1]
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            _apt("apt-get", "download", package, cwd=scratch)
            subprocess.run(["dpkg-deb", "--extract", next(Path(scratch).glob("*.deb")), f"{scratch}/tree"], check=True)
            Path(scratch, "tree").rename(tree)
    return tree


def kernel_elf():
    """The kernel, unpacked here because an emulated processor takes seconds over it at every boot."""
    tree = unpacked("linux-image-4kc-malta")
    elf = tree / "vmlinux"
    if not elf.exists():
        packed = next(tree.glob("boot/vmlinuz-*")).read_bytes()
        image = lzma.LZMADecompressor().decompress(packed[packed.rindex(b"\xfd7zXZ\0\0") :])
        address = 0x80100000  # where Malta's kernel is linked, and starts
        header = struct.pack("<16s2H5I6H", b"\x7fELF\1\1\1", 2, 8, 1, address, 52, 0, 0, 52, 32, 1, 0, 0, 0)
        segment = struct.pack("<8I", 1, 84, address, address, len(image), len(image), 7, 4)
        with tempfile.NamedTemporaryFile(dir=tree, delete=False) as draft:
            draft.write(header + segment + image)
        Path(draft.name).rename(elf)
    return elf
