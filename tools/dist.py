"""The cross builds: static binaries and packages in dist/, and the Rust test suites under qemu."""

import argparse
import os
import struct
import subprocess
import sys
from pathlib import Path

import packages

from targets import CARGO_ENV, PLANE_TARGET, ROOT, TARGETS, Target

DIST = ROOT / "dist"
BUILD = ROOT / "target/cross"
VENV = (ROOT / ".tools/venv/bin").resolve()
RUST_SOURCE = (ROOT / ".tools/rust-src").resolve()


def cargo(arguments: list[str], settings: dict[str, str]) -> None:
    local = {
        "PATH": f"{VENV}{os.pathsep}{os.environ['PATH']}",
        "CARGO_ZIGBUILD_PYTHON_PATH": str(VENV / "python"),
        # Lets the standard library's source live outside the toolchain, where rustup did not supply it.
        "__CARGO_TESTS_ONLY_SRC_ROOT": str(RUST_SOURCE),
    }
    subprocess.run(arguments, cwd=ROOT, env=os.environ | local | settings, check=True)


def without_sections(elf: bytes) -> bytes:
    """Keeps only what the kernel loads. On MIPS that drops .pdr, a twelfth of the file, which `strip` leaves."""
    order = "<" if elf[5] == 1 else ">"
    word, segment = ("I", "4xI8xI") if elf[4] == 1 else ("Q", "8xQ16xQ")
    header = struct.Struct(f"{order}24s3{word}I6H")
    ident, entry, segments_at, _, flags, size, segment_size, count, *_ = header.unpack_from(elf)
    spans = (struct.unpack_from(order + segment, elf, segments_at + i * segment_size) for i in range(count))
    end = max(offset + length for offset, length in spans)
    return header.pack(ident, entry, segments_at, 0, flags, size, segment_size, count, 0, 0, 0) + elf[size:end]


def build(builder: list[str], triple: str, package: str, settings: dict[str, str]) -> Path:
    directory = BUILD / package
    options = ["--release", "--locked", "--target", triple, "--target-dir", str(directory), "-p", package]
    cargo(builder + options, settings)
    binary = DIST / triple / package
    binary.parent.mkdir(parents=True, exist_ok=True)
    # A test may be running the previous one.
    fresh = binary.with_suffix(".new")
    fresh.write_bytes(without_sections((directory / triple / "release" / package).read_bytes()))
    fresh.chmod(0o755)
    print(f"{binary.relative_to(ROOT)}: {fresh.stat().st_size:,} bytes")
    return fresh.rename(binary)


def agent(target: Target, with_cross: bool) -> None:
    builder, settings = (["cross", "build"], {}) if with_cross else (["cargo", "zigbuild"], target.agent_env())
    packages.for_agent(target, build(builder, target.triple, "limpet-agent", settings), DIST)


def unwinding_env(rustflags: list[str]) -> dict[str, str]:
    return {
        "RUSTC_BOOTSTRAP": CARGO_ENV["RUSTC_BOOTSTRAP"],
        "CARGO_UNSTABLE_BUILD_STD": "std",
        "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(rustflags),
    }


def plane() -> None:
    # Panic messages name source files; the same names on every machine keep the build reproducible.
    cargo_home = os.environ.get("CARGO_HOME", Path.home() / ".cargo")
    remaps = [f"--remap-path-prefix={path}={name}" for path, name in [(cargo_home, "cargo"), (RUST_SOURCE, "rust")]]
    settings = unwinding_env(TARGETS[PLANE_TARGET].rustflags + [f"--remap-path-prefix={ROOT}=limpet", *remaps])
    packages.for_plane(build(["cargo", "zigbuild"], PLANE_TARGET, "limpet", settings), DIST)


def test(target: Target) -> None:
    runner = f"CARGO_TARGET_{target.triple.upper().replace('-', '_')}_RUNNER"
    settings = unwinding_env(target.rustflags) | {runner: f"qemu-{target.qemu}-static -cpu {target.cpu}"}
    options = ["--locked", "--tests", "--target", target.triple, "--target-dir", str(BUILD / "tests")]
    cargo(["cargo-zigbuild", "test", *options, "-p", "limpet-wire", "-p", "limpet-agent"], settings)


def bare_metal() -> None:
    """Proves that the wire crate needs neither std nor alloc."""
    options = ["--locked", "--target", "thumbv7em-none-eabihf", "--target-dir", str(BUILD / "bare-metal")]
    cargo(["cargo", "build", "-Zbuild-std=core", *options, "-p", "limpet-wire"], {"RUSTC_BOOTSTRAP": "1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["agents", "plane", "test", "bare-metal"])
    parser.add_argument("targets", nargs="*", help="Rust targets; all of them by default")
    parser.add_argument("--cross", action="store_true", help="build the agents with `cross`, in containers")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"unknown target {', '.join(sorted(unknown))}; choose from {', '.join(TARGETS)}")
    chosen = [TARGETS[triple] for triple in arguments.targets or TARGETS]
    match arguments.job:
        case "agents":
            for target in chosen:
                agent(target, arguments.cross)
        case "test":
            for target in chosen:
                test(target)
        case "plane":
            plane()
        case "bare-metal":
            bare_metal()


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
