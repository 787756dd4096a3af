# Each target first installs the system packages that it lacks: see scripts/install-packages.

CARGO ?= cargo
FUZZ := --manifest-path fuzz/Cargo.toml
# As cargo-fuzz sets it. The driver shows its model to the fuzz targets only then.
FUZZING := RUSTFLAGS='--cfg fuzzing'

.PHONY: demo test test-full test-asan test-rdma-core lint fuzz-targets bench
# The tests need the machine's cores to themselves.
.NOTPARALLEL:

# Verified traffic and its cost beside verbs, on a card or else on the emulator.
demo:
	@scripts/install-packages demo
	$(CARGO) run --locked --release -p mlx5-direct-cli -- demo

# On the emulator and, in a VM, on Soft-RoCE.
test:
	@scripts/install-packages test
	$(CARGO) test --locked --workspace

# Adds the sweeps, the soaks, and the emulator's errors held against Soft-RoCE's. The VM is told
# of the build's folder, which it would not see under /tmp.
test-full: test test-asan
	$(CARGO) test --locked --release --workspace --tests -- --ignored --test-threads 1 full_
	CARGO_TARGET_DIR="$(abspath $(or $(CARGO_TARGET_DIR),target))" \
		$(CARGO) test --locked --workspace --test suite \
		--config "target.'cfg(all())'.runner = ['$(CURDIR)/scripts/softroce-vm']" -- --ignored soft_roce_

# Naming the target keeps the sanitizer out of build scripts and procedural macros.
test-asan:
	@scripts/install-packages test
	RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=address $(CARGO) test --locked --release \
		--target "$$(rustc --print host-tuple)" --test conformance -- --ignored full_soak

# The command on another rdma-core, whose lib/ and bin/ lie in RDMA_CORE.
test-rdma-core:
	$(if $(wildcard $(RDMA_CORE)/lib/libibverbs.so.1),,$(error set RDMA_CORE to a prefix that has lib/libibverbs.so.1))
	@scripts/install-packages demo
	RDMA_CORE="$(abspath $(RDMA_CORE))" $(CARGO) test --locked --workspace --test command -- \
		--ignored another_rdma_core

lint:
	@scripts/install-packages lint
	$(CARGO) fmt --all --check
	$(CARGO) fmt $(FUZZ) --check
	shellcheck .ci/run scripts/*
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(FUZZING) $(CARGO) clippy $(FUZZ) --no-default-features --all-targets -- -D warnings
	RUSTDOCFLAGS=-Dwarnings $(CARGO) doc --locked --workspace --no-deps

# Only builds them. Run one with cargo-fuzz.
fuzz-targets:
	@scripts/install-packages fuzz
	$(FUZZING) $(CARGO) build $(FUZZ) --bins

# The cost of posting and polling, beside both interfaces of libmlx5.
bench:
	@scripts/install-packages bench
	$(CARGO) bench --locked --bench cost
