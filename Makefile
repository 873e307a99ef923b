PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
GASNET_TREE ?= $(CARGO_TARGET_DIR)/gasnet-tree

# Each seeded fault test runs for this long, which makes about 30 minutes in all.
SOAK_SECONDS ?= 360

.PHONY: all install gasnet-tree packages lint test soak

all:
	$(CARGO) build --release --locked -p gasline-cli -p gasline-ffi

install: all
	ffi/install '$(PREFIX)' '$(CARGO_TARGET_DIR)/release/gasline' '$(CARGO_TARGET_DIR)/release/libgasline_ffi.a'

gasnet-tree:
	CARGO='$(CARGO)' ffi/tree/write '$(GASNET_TREE)'

packages:
	tests/install-packages

lint:
	$(CARGO) fmt --all --check
	$(CARGO) check --workspace --locked
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings

test: packages lint
	$(CARGO) test --workspace --locked --no-fail-fast

soak: packages
	GASLINE_SOAK_SECONDS=$(SOAK_SECONDS) $(CARGO) test --workspace --locked \
		--test c --test conformance --test launch --test network faults::
