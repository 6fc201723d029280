# Each target installs what it needs: Debian packages with apt, and everything else under .tools/.
# docs/building.md has the details.

BIN := .tools/venv/bin
DIST := $(BIN)/python tools/dist.py
# The agents that the end-to-end tests run.
TESTED := mipsel-unknown-linux-musl mips-unknown-linux-musl armv7-unknown-linux-musleabihf x86_64-unknown-linux-musl
SHELL_SCRIPTS = $(shell grep -rlE '^\#!/bin/(ba)?sh' .ci openwrt plane/src agent-lite/src systemd targets tests tools --exclude='*.py' --exclude='*.rs' --exclude='*.pyc')

.PHONY: demo test lint dist plane bench test-targets reproducible generated

demo:
	@tools/setup.sh toolchain
	cargo build --locked
	target/debug/limpet demo

test:
	@tools/setup.sh build test
	cargo test --locked
	cargo build --locked
	$(DIST) bare-metal
	$(DIST) agents $(TESTED)
	$(BIN)/pytest tests -n 3

lint:
	@tools/setup.sh toolchain test
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict $(wildcard tools/*.py benches/*.py)
	shellcheck $(SHELL_SCRIPTS)
	if [ -f plane/web/package.json ]; then npm --prefix plane/web run lint; fi

# Everything, or with TARGETS="mips-unknown-linux-musl ..." those agents and their packages alone.
dist: $(if $(TARGETS),,plane)
	@tools/setup.sh build
	$(DIST) agents $(TARGETS)

plane:
	@tools/setup.sh build
	$(DIST) plane

bench: plane
	@tools/setup.sh test
	$(DIST) agents x86_64-unknown-linux-musl mips-unknown-linux-musl mipsel-unknown-linux-musl
	$(BIN)/python benches/run.py
	$(BIN)/python benches/ssh.py

# The Rust test suites of the wire crate and the agent, under qemu, on every target or on TARGETS.
test-targets:
	@tools/setup.sh build test
	$(DIST) test $(TARGETS)

# Builds dist/ again from a copy of the sources in another folder, and compares every byte.
reproducible: dist
	tools/rebuild.sh $(TARGETS)

generated:
	python3 tools/targets.py
