#!/bin/sh
# Usage: fuzz/run.sh [SECONDS [TARGET...]]
# Fuzzes each target in turn. Needs a nightly toolchain, a C++ compiler and `cargo install cargo-fuzz`.
set -eu
cd "$(dirname "$0")/.."
seconds=${1:-120}
[ $# -eq 0 ] || shift
# shellcheck disable=SC2046 # One word per target.
[ $# -gt 0 ] || set -- $(cargo +nightly fuzz list)
# The parsers hold no unsafe code, so a sanitizer would only cost speed.
for target; do
	cargo +nightly fuzz run --sanitizer none --debug-assertions --release "$target" -- \
		-max_total_time="$seconds" -timeout=10 -print_final_stats=1
done
