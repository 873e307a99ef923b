PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target

.PHONY: all install

all:
	$(CARGO) build --release --locked -p gasline-cli -p gasline-ffi

install: all
	ffi/install '$(PREFIX)' '$(CARGO_TARGET_DIR)/release/gasline' '$(CARGO_TARGET_DIR)/release/libgasline_ffi.a'
