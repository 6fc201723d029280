"""The build descriptions and the packages, checked with the tools that will consume them."""

import lzma
import os
import subprocess
import sys
import tomllib

import pytest
from board import dist_agent
from board.debian import ROOT

sys.path.insert(0, str(ROOT / "tools"))
import packages

import targets

DIST = ROOT / "dist"
MIPS = ["mips-unknown-linux-musl", "mipsel-unknown-linux-musl"]


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_generated_files_are_current():
    for path, text in targets.generated().items():
        assert path.read_text() == text, "run `make generated`"


@pytest.mark.parametrize("triple", targets.TARGETS)
def test_cross_gets_the_settings_that_make_dist_gives_cargo(triple, tmp_path):
    script(tmp_path / "cargo", 'echo "ARGS=$*"; env; exit 1')
    command = [sys.executable, ROOT / "tools/dist.py", "agents", triple]
    printed = subprocess.run(command, env={"PATH": f"{tmp_path}:/usr/bin"}, capture_output=True, text=True, check=False)
    given = dict(line.split("=", 1) for line in printed.stdout.splitlines())
    settings = {name: value for name, value in given.items() if name.startswith(("RUST", "CARGO_"))}
    del settings["CARGO_ZIGBUILD_PYTHON_PATH"]

    cross = tomllib.loads((ROOT / "Cross.toml").read_text())["target"][triple]
    assert dict(setting.split("=", 1) for setting in cross["env"]["passthrough"]) == settings
    assert ",".join(cross["build-std"]) == settings["CARGO_UNSTABLE_BUILD_STD"]
    assert f"--release --locked --target {triple}" in given["ARGS"]
    assert "-Crelocation-model=static" in settings["RUSTFLAGS"]
    assert ("--cfg=fix_y2038" in settings["RUSTFLAGS"]) == (triple in MIPS)


@pytest.mark.parametrize("triple", MIPS)
def test_the_feed_passes_the_mips_flag_on(triple, tmp_path):
    rust = tmp_path / "feeds/packages/lang/rust"
    rust.mkdir(parents=True)
    (rust / "rust-package.mk").write_text(f"RUSTC_TARGET_ARCH:={triple}\nCARGO_RUSTFLAGS+=-Cfrom-openwrt\n")
    (tmp_path / "package.mk").touch()
    (tmp_path / "rules.mk").write_text(f"INCLUDE_DIR:={tmp_path}\nshow:\n\t@echo $(PKG_VERSION) $(CARGO_RUSTFLAGS)\n")
    printed = output("make", "-s", f"TOPDIR={tmp_path}", cwd=ROOT / "openwrt/limpet-agent", env={"PATH": os.defpath})
    assert printed.split() == [targets.VERSION, "-Cfrom-openwrt", "--cfg=fix_y2038"]


def test_the_image_recipe_hands_imagebuilder_the_package_and_the_join_string(tmp_path):
    (tmp_path / "Makefile").write_text("image:\n\t@echo $(PROFILE) $(PACKAGES); cat $(FILES)/etc/config/limpet\n")
    package = DIST / f"limpet-agent_{targets.VERSION}-r1_mips_24kc.ipk"
    recipe = ["busybox", "ash", ROOT / "openwrt/build-image.sh", "a_router", package, "limpet1,x", "RWkey"]
    printed = output(*recipe, cwd=tmp_path, env={"PATH": os.defpath})
    assert printed.startswith("a_router limpet-agent\n")
    assert "option join 'limpet1,x'" in printed and "option publisher 'RWkey'" in printed
    assert (tmp_path / "packages" / package.name).exists()


def test_an_ipk_has_openwrts_layout(tmp_path):
    package = DIST / f"limpet-agent_{targets.VERSION}-r1_mips_24kc.ipk"
    assert package.read_bytes() == packages.ipk("mips_24kc", dist_agent(MIPS[0]).read_bytes()), "not reproducible"
    members = output("tar", "-xvzf", package, cwd=tmp_path).split()
    assert members == ["./", "./debian-binary", "./data.tar.gz", "./control.tar.gz"]
    assert (tmp_path / "debian-binary").read_text() == "2.0\n"

    output("tar", "-xzf", "control.tar.gz", cwd=tmp_path)
    assert "Architecture: mips_24kc\n" in (tmp_path / "control").read_text()
    assert (tmp_path / "conffiles").read_text() == "/etc/config/limpet\n"
    rows = [line.split() for line in output("tar", "-tvzf", "data.tar.gz", cwd=tmp_path).splitlines()]
    assert {row[1] for row in rows} == {"root/root"}
    assert {row[-1]: row[0] for row in rows if row[0][0] == "-"} == {
        "./etc/config/limpet": "-rw-------",
        "./etc/init.d/limpet-agent": "-rwxr-xr-x",
        "./lib/upgrade/keep.d/limpet-agent": "-rw-r--r--",
        "./usr/bin/limpet-agent": "-rwxr-xr-x",
    }


@pytest.fixture
def debian_root(tmp_path):
    """Both .debs, unpacked by dpkg beside systemd's own units."""
    root = tmp_path / "root"
    (root / "lib/systemd").mkdir(parents=True)
    output("cp", "-r", "/lib/systemd/system", root / "lib/systemd")
    packages.for_plane(ROOT / "target/debug/limpet", tmp_path)
    for name, folder in [("limpet", tmp_path), ("limpet-agent", DIST)]:
        package = folder / f"{name}_{targets.VERSION}_amd64.deb"
        assert output("dpkg-deb", "--field", package, "Package") == f"{name}\n"
        output("dpkg-deb", "--extract", package, root)
    return root


def test_systemd_accepts_the_units_and_finds_the_servers_hardened(debian_root):
    def analyze(*arguments):
        done = subprocess.run(
            ["systemd-analyze", f"--root={debian_root}", *arguments], capture_output=True, check=False
        )
        assert (done.returncode, done.stderr) == (0, b""), done.stdout.decode()

    for unit in ["limpet-agent.service", "limpet.service", "limpet-voter.service"]:
        analyze("verify", "--man=no", "--recursive-errors=no", debian_root / "lib/systemd/system" / unit)
    for unit in ["limpet.service", "limpet-voter.service"]:
        analyze("security", "--offline=true", "--threshold=20", unit)


@pytest.mark.parametrize("triple", MIPS)
def test_the_mips_agent_stays_small(triple):
    sizes = tomllib.loads((ROOT / "targets/size.toml").read_text())
    agent = dist_agent(triple).read_bytes()
    for form, size in {"plain": len(agent), "xz": len(lzma.compress(agent, preset=9 | lzma.PRESET_EXTREME))}.items():
        assert size <= sizes["limit"][form], f"{form}: {size:,} bytes is past the limit"
        allowed = sizes["recorded"][form] * 1.03
        assert size <= allowed, f"{form}: {size:,} bytes; if the growth is worth it, record it in targets/size.toml"
