#!/bin/sh
# Builds the given targets, or everything, from a copy of the sources, and compares the result with dist/.
set -eu
cd "$(dirname "$0")/.."
original=$PWD
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
git ls-files --cached --others --exclude-standard -z | xargs -0 cp --parents --target-directory "$copy"
ln -s "$original/.tools" "$copy/.tools"
make -C "$copy" dist TARGETS="$*"
cd "$copy/dist"
find . -type f -exec sha256sum {} + | (cd "$original/dist" && sha256sum --check)
