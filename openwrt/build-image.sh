#!/bin/sh
# Builds a firmware image whose boards enroll themselves at first boot. Run it in an unpacked OpenWrt ImageBuilder.
# Usage: build-image.sh PROFILE PACKAGE JOIN [PUBLISHER_KEY]
#   PACKAGE is the .ipk or .apk from dist/ for the board; JOIN comes from `limpet key create --uses N`.
set -eu
[ $# -ge 3 ] || {
    echo "usage: $0 PROFILE PACKAGE JOIN [PUBLISHER_KEY]" >&2
    exit 2
}
case "$3${4-}" in *\'*)
    echo "$0: a join string or key holds no quote; paste it again" >&2
    exit 2
    ;;
esac

files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT
mkdir -p "$files/etc/config" packages
cp "$2" packages/
cat >"$files/etc/config/limpet" <<CONFIG
config agent 'agent'
	option join '$3'
	option publisher '${4-}'
CONFIG
chmod 600 "$files/etc/config/limpet"
make image PROFILE="$1" PACKAGES="limpet-agent ${PACKAGES-}" FILES="$files"
