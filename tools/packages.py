"""Writes the .ipk, .apk and .deb packages. The same inputs always give the same bytes."""

import gzip
import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from targets import ROOT, VERSION, Target

Files = dict[str, tuple[bytes, int]]
"""Path inside the package, to content and mode."""

EPOCH = int(os.environ.get("SOURCE_DATE_EPOCH", "946684800"))
AGENT_SUMMARY = "Remote terminals, files, tunnels and signed updates for a board behind NAT"
PLANE_SUMMARY = "The plane that Limpet's boards dial, and the operator's command line"
OPENWRT = ROOT / "openwrt/limpet-agent"
UCI_CONFIG = "/etc/config/limpet"


def tar_gz(files: Files) -> bytes:
    directories = {str(parent) for path in files for parent in PurePosixPath(path).parents}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path in sorted(directories) + list(files):
            entry = tarfile.TarInfo("." if path == "." else f"./{path}")
            content, entry.mode = files.get(path, (b"", 0o755))
            entry.type = tarfile.DIRTYPE if path in directories else tarfile.REGTYPE
            entry.size, entry.mtime, entry.uname, entry.gname = len(content), EPOCH, "root", "root"
            tar.addfile(entry, io.BytesIO(content))
    return gzip.compress(archive.getvalue(), mtime=0)


def ar(members: Files) -> bytes:
    archive = b"!<arch>\n"
    for name, (content, mode) in members.items():
        archive += f"{name:16}{EPOCH:<12}{0:<6}{0:<6}{mode:<8o}{len(content):<10}`\n".encode()
        archive += content + b"\n" * (len(content) % 2)
    return archive


def data(text: str) -> tuple[bytes, int]:
    return text.encode(), 0o644


def scripts(directory: Path, pattern: str) -> Files:
    return {path.name.split(".")[-1]: (path.read_bytes(), 0o755) for path in sorted(directory.glob(pattern))}


def control(name: str, architecture: str, size: int, summary: str, version: str = VERSION) -> Files:
    fields = {
        "Package": name,
        "Version": version,
        "Architecture": architecture,
        "Maintainer": "The Limpet project",
        "Section": "net",
        "Installed-Size": size,
        "Description": summary,
    }
    return {"control": data("".join(f"{field}: {value}\n" for field, value in fields.items()))}


def openwrt_files(agent: bytes) -> Files:
    return {
        "etc/config/limpet": ((OPENWRT / "files/limpet.config").read_bytes(), 0o600),
        "etc/init.d/limpet-agent": ((OPENWRT / "files/limpet-agent.init").read_bytes(), 0o755),
        "lib/upgrade/keep.d/limpet-agent": ((OPENWRT / "files/limpet-agent.keep").read_bytes(), 0o644),
        "usr/bin/limpet-agent": (agent, 0o755),
    }


def ipk(architecture: str, agent: bytes, version: str = VERSION) -> bytes:
    meta = control("limpet-agent", architecture, len(agent), AGENT_SUMMARY, f"{version}-r1")
    meta |= {"conffiles": data(f"{UCI_CONFIG}\n")} | scripts(OPENWRT / "scripts", "*")
    archives = {"data.tar.gz": tar_gz(openwrt_files(agent)), "control.tar.gz": tar_gz(meta)}
    return tar_gz({"debian-binary": data("2.0\n")} | {name: (content, 0o644) for name, content in archives.items()})


def has_apk_tools_3() -> bool:
    return bool(shutil.which("apk")) and subprocess.getoutput("apk --version").startswith("apk-tools 3")


def write_apk(architecture: str, agent: bytes, output: Path) -> None:
    files = openwrt_files(agent)
    config_digest = hashlib.sha256(files[UCI_CONFIG[1:]][0]).hexdigest()
    files |= {
        "lib/apk/packages/limpet-agent.list": data("".join(f"/{path}\n" for path in files)),
        "lib/apk/packages/limpet-agent.conffiles": data(f"{UCI_CONFIG}\n"),
        "lib/apk/packages/limpet-agent.conffiles_static": data(f"{UCI_CONFIG} {config_digest}\n"),
    }
    info = {"name": "limpet-agent", "version": f"{VERSION}-r1", "arch": architecture, "description": AGENT_SUMMARY}
    hooks = {"post-install": "postinst", "post-upgrade": "postinst", "pre-deinstall": "prerm"}
    with tempfile.TemporaryDirectory() as tree:
        for name, (content, mode) in files.items():
            path = Path(tree, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(mode)
        # apk records each file's owner, and in a user namespace ours reads as root.
        command = ["unshare", "--map-root-user", "apk", "mkpkg", "--files", tree, "--output", str(output)]
        command += [word for key, value in info.items() for word in ("--info", f"{key}:{value}")]
        command += [word for hook, name in hooks.items() for word in ("--script", f"{hook}:{OPENWRT}/scripts/{name}")]
        subprocess.run(command, check=True, env=os.environ | {"SOURCE_DATE_EPOCH": str(EPOCH)})


def write_deb(binary: Path, architecture: str, summary: str, units: list[str], dist: Path) -> None:
    name = binary.name
    files: Files = {f"usr/bin/{name}": (binary.read_bytes(), 0o755)}
    files |= {f"lib/systemd/system/{unit}": data((ROOT / "systemd" / unit).read_text()) for unit in units}
    meta = control(name, architecture, binary.stat().st_size // 1024, summary)
    meta |= scripts(ROOT / "systemd/debian", f"{name}.*")
    archives = {"debian-binary": b"2.0\n", "control.tar.gz": tar_gz(meta), "data.tar.gz": tar_gz(files)}
    package = ar({member: (content, 0o644) for member, content in archives.items()})
    (dist / f"{name}_{VERSION}_{architecture}.deb").write_bytes(package)


def for_agent(target: Target, binary: Path, dist: Path) -> None:
    agent = binary.read_bytes()
    for architecture in target.openwrt:
        (dist / f"limpet-agent_{VERSION}-r1_{architecture}.ipk").write_bytes(ipk(architecture, agent))
        if has_apk_tools_3():
            write_apk(architecture, agent, dist / f"limpet-agent-{VERSION}-r1_{architecture}.apk")
    if target.debian:
        write_deb(binary, target.debian, AGENT_SUMMARY, ["limpet-agent.service"], dist)


def for_plane(binary: Path, dist: Path) -> None:
    write_deb(binary, "amd64", PLANE_SUMMARY, ["limpet.service", "limpet-voter.service"], dist)
