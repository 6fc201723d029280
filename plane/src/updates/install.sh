#!/bin/sh
# Installs Limpet's agent @VERSION@, enrolls this board and starts the service.
# Usage: sh install.sh JOIN [--name NAME]
# Downloads are checked against the digests below, so they need no trusted certificate.
set -eu
export LC_ALL=C
agents='@AGENTS@'
publisher='@PUBLISHER@'

fail() {
    echo "limpet: $*" >&2
    exit 1
}

# Spells bytes of the shell's ELF header as letters, because a board may have neither od nor hexdump.
header() {
    dd if=/bin/sh bs=1 skip="$1" count=2 2>/dev/null | tr '\000\001\002\010\050\076\267' '012MAXB'
}

cpu_has() {
    grep -qE "$1" /proc/cpuinfo
}

choose_target() {
    # The word size and byte order, then the machine.
    case $(header 4)$(header 18) in
    120M) echo mips-unknown-linux-musl ;;
    11M0) echo mipsel-unknown-linux-musl ;;
    21X0) echo x86_64-unknown-linux-musl ;;
    21B0) echo aarch64-unknown-linux-musl ;;
    11A0)
        if cpu_has '^Features.* (vfpv3|fp)'; then
            echo armv7-unknown-linux-musleabihf
        elif cpu_has '^Features.* vfp'; then
            echo arm-unknown-linux-musleabihf
        elif cpu_has '\(v7l\)'; then
            echo armv7-unknown-linux-musleabi
        fi
        ;;
    esac
}

# A plane that ends TLS itself serves downloads in plain HTTP on the same port, which any wget can fetch.
web_url() {
    echo "$1" | sed -E 's,^(pinned://(\[.*\]|[^:/]*))(/|$),\1:443\3,; s,^pinned,http,'
}

fetch() {
    { wget -qO "$file" --no-check-certificate "$1" || curl -fsko "$file" "$1"; } 2>/dev/null &&
        [ "$(sha256sum <"$file")" = "$digest  -" ]
}

[ $# -ge 1 ] || fail "the join string is missing; paste the whole line from \`limpet key create\`"
[ "$(id -u)" = 0 ] || fail "installing needs root; paste the line again with sudo before it"

target=$(choose_target)
[ -n "$target" ] || fail "no agent is built for this processor ($(uname -m)); docs/building.md lists the targets"
digest=$(echo "$agents" | sed -n "s/^$target //p")
[ -n "$digest" ] || fail "release @VERSION@ has no agent for $target; build it with \`make dist\` and publish again"

file=$(mktemp)
trap 'rm -f "$file"' EXIT
urls=${1#*,}
urls=${urls%,nsk_*},
until fetch "$(web_url "${urls%%,*}")/api/downloads/$digest"; do
    urls=${urls#*,}
    [ -n "$urls" ] || fail "no intact agent came from the plane; check the network and the room in /tmp, then try again"
done
chmod 700 "$file"

# Installing comes first, so that a board without room spends no key.
"$file" service install
"$file" enroll "$@" --publisher "$publisher"
