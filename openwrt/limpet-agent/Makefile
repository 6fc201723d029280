# Builds the agent from this checkout with OpenWrt's own toolchain. Add the feed with:
#   echo "src-link limpet /path/to/limpet/openwrt" >>feeds.conf
include $(TOPDIR)/rules.mk
include ./targets.mk

PKG_NAME:=limpet-agent
PKG_VERSION:=$(LIMPET_VERSION)
PKG_RELEASE:=1
PKG_LICENSE:=MIT
PKG_BUILD_DEPENDS:=rust/host
PKG_BUILD_PARALLEL:=1
LIMPET_SOURCE:=$(realpath $(CURDIR))/../..

include $(INCLUDE_DIR)/package.mk
include $(TOPDIR)/feeds/packages/lang/rust/rust-package.mk

CARGO_RUSTFLAGS+=$(LIMPET_RUSTFLAGS_$(RUSTC_TARGET_ARCH))

define Package/limpet-agent
  SECTION:=net
  CATEGORY:=Network
  TITLE:=Remote terminals, files, tunnels and signed updates
  DEPENDS:=$(RUST_ARCH_DEPENDS)
endef

define Package/limpet-agent/description
  Dials out to a Limpet plane, so that an operator can reach this board behind NAT.
endef

define Package/limpet-agent/conffiles
/etc/config/limpet
endef

define Build/Prepare
	$(CP) $(addprefix $(LIMPET_SOURCE)/,Cargo.toml Cargo.lock .cargo agent-lite benches link openwrt plane systemd wire-nostd) \
		$(PKG_BUILD_DIR)/
endef

Build/Compile=$(call Build/Compile/Cargo,agent-lite,--locked)

define Package/limpet-agent/install
	$(INSTALL_DIR) $(1)/usr/bin $(1)/etc/config $(1)/etc/init.d $(1)/lib/upgrade/keep.d
	$(INSTALL_BIN) $(PKG_INSTALL_DIR)/bin/limpet-agent $(1)/usr/bin/
	$(INSTALL_CONF) ./files/limpet.config $(1)/etc/config/limpet
	$(INSTALL_BIN) ./files/limpet-agent.init $(1)/etc/init.d/limpet-agent
	$(INSTALL_DATA) ./files/limpet-agent.keep $(1)/lib/upgrade/keep.d/limpet-agent
endef

define Package/limpet-agent/postinst
$(file <./scripts/postinst)
endef

$(eval $(call BuildPackage,limpet-agent))
