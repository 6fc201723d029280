#!/bin/sh
# Installs what a make target needs, and returns at once when it is all there.
# Usage: tools/setup.sh toolchain|build|test...
set -eu
cd "$(dirname "$0")/.."
mkdir -p .tools
tools=$(cd .tools && pwd -P)

fail() {
    echo "setup: $*" >&2
    exit 1
}

# Runs as root. The tests start their own servers, so apt must neither start nor enable any.
install_without_services() {
    policy=/usr/sbin/policy-rc.d
    preset=/run/systemd/system-preset/00-limpet-setup.preset
    temporary=$preset
    trap 'rm -f $temporary' EXIT
    trap 'exit 1' HUP INT TERM
    if [ ! -e $policy ]; then
        temporary="$temporary $policy"
        printf '#!/bin/sh\nexit 101\n' >$policy
        chmod 755 $policy
    fi
    mkdir -p "${preset%/*}"
    echo 'disable *' >$preset
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

debian_packages() {
    if ! command -v dpkg-query >/dev/null; then
        echo "setup: this is not Debian; install the equivalents of $1 yourself" >&2
        return
    fi
    missing=$(sed '/^#/d' "$1" | while read -r package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || echo "$package"
    done)
    [ -n "$missing" ] || return 0
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    # shellcheck disable=SC2086 # one word per package
    $sudo tools/setup.sh --as-root $missing
}

python_packages() {
    installed=$tools/venv/${1##*/}
    ! cmp -s "$1" "$installed" || return 0
    python3 -c 'import tomllib' 2>/dev/null || fail "Python 3.11 or newer is needed as python3"
    [ -x "$tools/venv/bin/pip" ] || python3 -m venv "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --requirement "$1"
    cp "$1" "$installed"
}

# Leaves .tools/rust-src pointing at the standard library's source, which the cross builds compile.
rust_source() {
    version=$(rustc --version | cut -d' ' -f2)
    library=lib/rustlib/src/rust/library
    root=$(rustc --print sysroot)
    conda=$tools/rust-src-$version
    if [ ! -d "$root/$library" ] && [ ! -d "$conda/$library" ] && ! rustup component add rust-src; then
        command -v micromamba >/dev/null || fail "rust-src $version is missing; install it with rustup or micromamba"
        micromamba create --quiet --yes --prefix "$conda" --channel conda-forge "rust-src=$version"
    fi
    [ -d "$root/$library" ] || root=$conda
    [ "$(readlink "$tools/rust-src")" = "$root/$library" ] || ln -sfn "$root/$library" "$tools/rust-src"
}

toolchain() {
    command -v cargo >/dev/null || fail "cargo is missing; install Rust from https://rustup.rs"
    command -v cc >/dev/null || debian_packages tools/packages-build.txt
    command -v npm >/dev/null || fail "npm is missing; install Node.js 20 or newer, which bundles the console"
}

if [ "${1-}" = --as-root ]; then
    shift
    install_without_services "$@"
    exit
fi

for step; do
    case $step in
    toolchain) toolchain ;;
    build)
        toolchain
        debian_packages tools/packages-build.txt
        python_packages tools/requirements-build.txt
        rust_source
        ;;
    test)
        debian_packages tools/packages-test.txt
        python_packages tools/requirements-test.txt
        ;;
    *) fail "unknown step $step; use toolchain, build or test" ;;
    esac
done
