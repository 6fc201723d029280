"""Reads targets/targets.toml. Run as a program, it rewrites the files that are generated from it."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSION: str = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
PLANE_TARGET = "x86_64-unknown-linux-musl"
GENERATED = "# Generated from targets/targets.toml by `make generated`."

_DESCRIPTION = tomllib.loads((ROOT / "targets/targets.toml").read_text())
CARGO_ENV: dict[str, str] = _DESCRIPTION["env"]
SIZE_RUSTFLAGS: list[str] = _DESCRIPTION["size_rustflags"]


@dataclass(frozen=True)
class Target:
    triple: str
    rustflags: list[str]
    qemu: str
    cpu: str
    openwrt: list[str]
    debian: str | None = None

    def agent_env(self) -> dict[str, str]:
        """Every setting of the shipped agent's build."""
        return CARGO_ENV | {"RUSTFLAGS": " ".join(self.rustflags + SIZE_RUSTFLAGS)}


TARGETS = {
    triple: Target(triple, **fields | {"rustflags": _DESCRIPTION["rustflags"] + fields.get("rustflags", [])})
    for triple, fields in _DESCRIPTION["target"].items()
}


def cross_toml() -> str:
    lines = [GENERATED, "", "[build]", 'dockerfile = "targets/Dockerfile"', ""]
    lines += ["[build.env]", 'passthrough = ["LIMPET_PUBLISHER_KEY"]']
    std_crates = CARGO_ENV["CARGO_UNSTABLE_BUILD_STD"].split(",")
    for target in TARGETS.values():
        lines += ["", f"[target.{target.triple}]", f"build-std = {json.dumps(std_crates)}", "env.passthrough = ["]
        lines += [f"    {json.dumps(f'{name}={value}')}," for name, value in target.agent_env().items()]
        lines += ["]"]
    return "\n".join(lines) + "\n"


def feed_flags() -> str:
    """OpenWrt links against its own shared musl, so the feed takes only the flags that a target itself needs."""
    lines = [GENERATED, f"LIMPET_VERSION:={VERSION}"]
    for target in TARGETS.values():
        if own := target.rustflags[len(_DESCRIPTION["rustflags"]) :]:
            lines.append(f"LIMPET_RUSTFLAGS_{target.triple}:={' '.join(own)}")
    return "\n".join(lines) + "\n"


def generated() -> dict[Path, str]:
    return {ROOT / "Cross.toml": cross_toml(), ROOT / "openwrt/limpet-agent/targets.mk": feed_flags()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
