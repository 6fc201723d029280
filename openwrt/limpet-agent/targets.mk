# Generated from targets/targets.toml by `make generated`.
LIMPET_VERSION:=0.17.0
LIMPET_RUSTFLAGS_mips-unknown-linux-musl:=--cfg=fix_y2038
LIMPET_RUSTFLAGS_mipsel-unknown-linux-musl:=--cfg=fix_y2038
LIMPET_RUSTFLAGS_x86_64-unknown-linux-musl:=--cfg=chacha20_avx512
