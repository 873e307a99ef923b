PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
GASNET_TREE ?= $(CARGO_TARGET_DIR)/gasnet-tree
DIST ?= $(CARGO_TARGET_DIR)/dist
BUILT = '$(CARGO_TARGET_DIR)/release/gasline' '$(CARGO_TARGET_DIR)/c-library/libgasline_ffi.a'

# Each seeded fault test runs for this long, which makes about 30 minutes in all.
SOAK_SECONDS ?= 360

# `make check` leaves out the tests whose names hold these. They need root, or a package beyond a C compiler:
NEEDS_MORE = ofi foreign:: hosts::a_real_sshd gasnet:: faults:: other_launchers control_groups chapel_like \
	a_cgroups_limits a_timeline_holds a_host_that_is_cut_off an_ordinary_user another_user
# These take longest, and others cover the same code:
SLOWEST = unsound_programs_do_not_compile many_ranks more_senders_than_lanes \
	a_barrier_holds_every_member slices_keep_rank_order large_blocks_pass costs_grow_no_faster no_member_sends_much
CHECK = GASLINE_TEST_NO_OFI=1 $(CARGO) test --workspace --locked --no-fail-fast
SKIP = $(addprefix --skip ,$(NEEDS_MORE) $(SLOWEST))

.PHONY: all install dist gasnet-tree kernels packages lint check test soak

all:
	$(CARGO) build --release --locked -p gasline-cli
	$(CARGO) build --profile c-library --locked -p gasline-ffi

install: all
	ffi/install '$(PREFIX)' $(BUILT)

dist: all
	CARGO='$(CARGO)' ffi/tree/write '$(DIST)' $(BUILT)

gasnet-tree:
	CARGO='$(CARGO)' ffi/tree/write '$(GASNET_TREE)'

kernels:
	runtime/cuda/kernels/compile runtime/cuda/kernels/library.cu apps/src/bench/suites/cuda/kernels.cu

packages:
	tests/install-packages

lint:
	$(CARGO) fmt --all --check
	$(CARGO) check --workspace --locked
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --workspace --lib --no-deps --locked

check:
	@for tool in cc pkg-config; do command -v $$tool >/dev/null || \
		{ echo "make check needs $$tool; on Debian, install gcc and pkg-config" >&2; exit 1; }; done
	$(CHECK) --lib --test layers --test hot_lock --test copy --test threads --test channels --test liveness \
		--test loopback -- $(addprefix --skip ,another_user $(SLOWEST))
	$(CHECK) --test api --test applications --test launch -- $(SKIP)
	$(CHECK) --test conformance -- suite:: $(SKIP)
	$(CHECK) --test c -- api:: $(SKIP)

test: packages lint
	$(CARGO) test --workspace --locked --no-fail-fast

soak: packages
	GASLINE_SOAK_SECONDS=$(SOAK_SECONDS) $(CARGO) test --workspace --locked \
		--test c --test conformance --test launch --test network faults::
