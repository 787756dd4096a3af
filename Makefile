# Each target first installs the system packages that it lacks: see scripts/install-packages.

CARGO ?= cargo
FUZZ := --manifest-path fuzz/Cargo.toml
# As cargo-fuzz sets it. The driver shows its model to the fuzz targets only then.
FUZZING := RUSTFLAGS='--cfg fuzzing'
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
SIDEWAY := --manifest-path examples/sideway/Cargo.toml

AARCH64 := aarch64-unknown-linux-gnu
# A Rust that has that target's standard library: the usual one, or else conda-forge's.
AARCH64_RUSTC ?= $(if $(wildcard $(shell rustc --target $(AARCH64) --print target-libdir)),rustc,$(TOOLS)/rust-aarch64/bin/rustc)
CROSS = RUSTC="$(AARCH64_RUSTC)" CARGO_BUILD_TARGET=$(AARCH64) \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='qemu-aarch64 -L /usr/aarch64-linux-gnu'

# BASELINES may name a prefix whose UCX and rdma-core are measured in place of the system's.
ifdef BASELINES
PREFIX := $(or $(realpath $(BASELINES)),$(error BASELINES names no folder))
WITH_BASELINES := --config "target.'cfg(all())'.runner = ['env', 'C_INCLUDE_PATH=$(PREFIX)/include', \
	'LIBRARY_PATH=$(PREFIX)/lib', 'LD_LIBRARY_PATH=$(PREFIX)/lib']"
endif
COST := $(CARGO) bench --locked $(WITH_BASELINES) -p mlx5-bench --bench cost --
FEATURES := rdmacm serde tokio
TOOLS := $(TARGET_DIR)/tools

# The assembly tests have their own targets.
TEST := $(CARGO) test --locked --workspace --exclude mlx5-assembly
# A filter matches any part of a name, so the `::` keeps a name like `a_full_cq` out of the long forms.
LONG := ::full_
# The tests for the VM, for `test-rdma-core`, and for a card.
NOT_ON_HOST := --skip softroce --skip another_rdma_core --skip installed_device
# The stored errors of tests/compile_fail are in the words of the Rust that `test-api` insists on.
ERRORS_OF := $(shell sed -n 's/^rust=//p' scripts/public-api)
OTHER_RUST = $(if $(filter $(ERRORS_OF).%,$(shell rustc --version)),,\
	$(warning ignored: tests/compile_fail, which needs Rust $(ERRORS_OF))--skip misuses_do_not_compile)
# Many tests only wait for a time-out, so there are more threads than cores.
TEST_THREADS ?= $(shell echo $$((2 * $$(nproc))))
# The launcher of the VM finds the test programs in the messages of their build.
BUILD_TESTS := --no-run --message-format=json-render-diagnostics >"$(TARGET_DIR)/tests.json"
IN_VM := --quiet --test softroce-vm <"$(TARGET_DIR)/tests.json" --

.PHONY: api api-tools test-api test-api-snapshot test-release deny test-install test-sideway
.PHONY: demo build-tests test test-softroce test-full test-long test-harsh test-asan test-tsan test-rdma-core lint fuzz fuzz-targets
.PHONY: test-assembly test-assembly-aarch64 test-aarch64 aarch64-tools
.PHONY: bench figures budgets test-budgets
.PHONY: c-library install header dist test-dist lint-workflows
# The tests need the machine's cores to themselves.
.NOTPARALLEL:

# Verified traffic and its cost beside verbs, on a card or else on the emulator.
demo:
	@scripts/install-packages demo
	$(CARGO) run --locked --release -p mlx5-direct-cli -- demo

build-tests:
	@scripts/install-packages test
	@mkdir -p "$(TARGET_DIR)"
	$(TEST) $(BUILD_TESTS)

# All but the long forms. The pipe carries nothing: it runs the VM at the same time as the other
# tests, and fails if either does.
test: SHELL := bash
test: build-tests
	set -o pipefail; $(TEST) $(IN_VM) --skip $(LONG) | \
		$(TEST) --no-fail-fast -- --include-ignored --test-threads $(TEST_THREADS) \
		--skip $(LONG) $(NOT_ON_HOST) $(OTHER_RUST)

# ONLY selects tests by a part of their name.
test-softroce: build-tests
	$(TEST) $(IN_VM) --skip $(LONG) $(ONLY)

# Adds the sweeps, the soaks, and the checks whose tools take minutes to build.
test-full: test test-harsh test-long test-asan test-tsan test-install test-dist test-sideway lint-workflows test-release test-api test-budgets test-assembly-aarch64 fuzz-targets

# The driver's and the transport's tests, on a NIC that takes every liberty.
test-harsh: build-tests
	MLX5_EMULATOR_HARSH=1 $(TEST) --no-fail-fast $(addprefix --test ,api soak interop c links messages job guarantees) -- \
		--test-threads $(TEST_THREADS)

test-long: build-tests
	@scripts/install-packages full
	$(TEST) --release --tests $(BUILD_TESTS)
	$(TEST) --release --tests -- --ignored --test-threads 1 $(LONG) $(NOT_ON_HOST)
	$(TEST) --release $(IN_VM) $(LONG)

# Naming the target keeps the sanitizer out of build scripts and procedural macros.
test-asan:
	@scripts/install-packages test
	RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=address $(CARGO) test --locked --release \
		--target "$$(rustc --print host-tuple)" --test soak -- --ignored full_soak

# The tests that start threads. ThreadSanitizer sees a lock only if std is built with it too.
THREADED := threads:: races:: registers:: split:: sleeping:: pool:: tokio:: cross_channel::chains:: rendezvous:: requests::
RUST_SRC = $(firstword $(wildcard $(shell rustc --print sysroot)/lib/rustlib/src) $(TOOLS)/rust-src/lib/rustlib/src)
test-tsan:
	@scripts/install-packages test
	@test -d "$(RUST_SRC)" || micromamba create -y -q -p $(TOOLS)/rust-src -c conda-forge --no-deps \
		rust-src=$$(rustc --version | cut -d' ' -f2) || { echo "run rustup component add rust-src" >&2; exit 1; }
	RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=thread __CARGO_TESTS_ONLY_SRC_ROOT="$(RUST_SRC)/rust/library" \
		TSAN_OPTIONS=halt_on_error=1 $(CARGO) test --locked -Zbuild-std --target "$$(rustc --print host-tuple)" \
		--target-dir "$(TARGET_DIR)/tsan" -p mlx5-direct -p mlx5-transport \
		--test api --test links --test messages --test job -- $(THREADED)

# The last commit from outside the checkout: from git, from the packages, and as a dependency.
test-install:
	@scripts/install-packages test-install
	scripts/test-install

# The example that adopts the queues of the sideway crate, which is slow to build and so stands apart.
test-sideway:
	@scripts/install-packages sideway
	$(CARGO) clippy $(SIDEWAY) --target-dir "$(TARGET_DIR)/sideway" --all-targets -- -D warnings
	$(CARGO) test $(SIDEWAY) --target-dir "$(TARGET_DIR)/sideway"

# The command and the preloaded library on another rdma-core, whose lib/ and bin/ lie in RDMA_CORE.
# FULL=1 adds the long forms.
test-rdma-core: SHELL := bash
test-rdma-core:
	$(if $(wildcard $(RDMA_CORE)/lib/libibverbs.so.1),,$(error set RDMA_CORE to a prefix that has lib/libibverbs.so.1))
	@scripts/install-packages test $(if $(FULL),&& scripts/install-packages full)
	@mkdir -p "$(TARGET_DIR)"
	set -o pipefail; RDMA_CORE="$(abspath $(RDMA_CORE))" $(TEST) --test command --test preload -- \
		--ignored another_rdma_core $(if $(FULL),--test-threads 1,--skip $(LONG)) | tee "$(TARGET_DIR)/rdma-core.log"
	@! grep -q '^test result: ok\. 0 ' "$(TARGET_DIR)/rdma-core.log" || \
		{ echo "no test ran on that rdma-core: correct the test's name in the Makefile" >&2; exit 1; }

# The barriers and stores that the release build really runs.
test-assembly:
	@scripts/install-packages assembly
	$(CARGO) test --locked --release -p mlx5-assembly

# In a folder of its own, another compiler causes no rebuild of the rest.
test-assembly-aarch64: aarch64-tools
	$(CROSS) $(CARGO) build --locked --release -p mlx5-assembly --target-dir "$(TARGET_DIR)/cross"
	PROBE="$(TARGET_DIR)/cross/$(AARCH64)/release/probe" $(CARGO) test --locked --release -p mlx5-assembly

# The tests that need no device, under qemu-user. CC is for the check of the bindings' layouts.
test-aarch64: test-assembly-aarch64
	$(CROSS) CC=aarch64-linux-gnu-gcc $(CARGO) test --locked -p mlx5-hwdefs -p mlx5-direct \
		--target-dir "$(TARGET_DIR)/cross" --lib --test formats --config profile.dev.package.mlx5-emulator.opt-level=0

aarch64-tools:
	@command -v "$(AARCH64_RUSTC)" >/dev/null || micromamba create -y -q -p $(TOOLS)/rust-aarch64 -c conda-forge --no-deps \
		rust=1.94.0 rust-std-$(AARCH64)=1.94.0 rust-std-x86_64-unknown-linux-gnu=1.94.0 || \
		{ echo "Rust lacks the target: run rustup target add $(AARCH64)" >&2; exit 1; }
	@scripts/install-packages aarch64

lint:
	@scripts/install-packages lint
	$(CARGO) fmt --all --check
	$(CARGO) fmt $(FUZZ) --check
	$(CARGO) fmt $(SIDEWAY) --check
	$(CARGO) fmt --manifest-path api/Cargo.toml --check
	shellcheck .ci/run scripts/*
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --workspace --test softroce-vm -- -D warnings
	$(FUZZING) $(CARGO) clippy $(FUZZ) --no-default-features --all-targets -- -D warnings
	for feature in '' $(FEATURES); do \
		$(CARGO) clippy --locked -p mlx5-direct --features "$$feature" -- -D warnings || exit; done
	$(CARGO) clippy --locked --manifest-path api/Cargo.toml --target-dir "$(TARGET_DIR)" -- -D warnings
	RUSTDOCFLAGS=-Dwarnings $(CARGO) doc --locked --workspace --no-deps $(FEATURES:%=--features mlx5-direct/%)

# Apart from `lint`, since Debian has no package of actionlint.
lint-workflows: $(if $(shell command -v actionlint),,$(TOOLS)/actionlint/bin/actionlint)
	@scripts/install-packages lint
	PATH="$$PATH:$(TOOLS)/actionlint/bin" actionlint .github/workflows/*.yml

$(TOOLS)/actionlint/bin/actionlint:
	micromamba create -y -q -p $(TOOLS)/actionlint -c conda-forge actionlint=1.7 || \
		{ echo "install actionlint, or micromamba to fetch it" >&2; exit 1; }

# The public Rust API, against the last release and against its snapshot.
test-api: api-tools
	PATH="$$PATH:$(TOOLS)/bin" scripts/public-api check

test-api-snapshot:
	scripts/public-api snapshot

# Rewrites the snapshot.
api:
	scripts/public-api write

api-tools: $(if $(shell command -v cargo-semver-checks),,$(TOOLS)/bin/cargo-semver-checks)

# Unoptimised, since its build takes far longer than its run.
$(TOOLS)/bin/cargo-semver-checks:
	$(CARGO) install --locked --debug --root $(TOOLS) --target-dir $(TOOLS)/build cargo-semver-checks@0.51.0 \
		--config profile.dev.debug=false --config profile.dev.incremental=false \
		$(foreach key,opt-level=0 debug-assertions=false overflow-checks=false,--config 'profile.dev.package."*".$(key)')

# The last release's examples and command, on today's crates.
test-release:
	@scripts/install-packages test
	scripts/test-release

# The dependencies' licences, versions and sources, by deny.toml.
deny: $(if $(shell command -v cargo-deny),,$(TOOLS)/deny/bin/cargo-deny)
	PATH="$$PATH:$(TOOLS)/deny/bin" cargo-deny --locked check licenses bans sources

# In a folder of its own, since micromamba refuses one that holds other files.
$(TOOLS)/deny/bin/cargo-deny:
	if command -v micromamba >/dev/null; then micromamba create -y -q -p $(TOOLS)/deny -c conda-forge cargo-deny=0.19; \
	else $(CARGO) install --locked --root $(TOOLS)/deny cargo-deny@^0.19; fi

# Runs each fuzz target for SECONDS of CPU time. ONLY may name some.
SECONDS ?= 600
fuzz:
	@scripts/install-packages fuzz
	scripts/fuzz $(SECONDS) $(ONLY)

# Only builds them.
fuzz-targets:
	@scripts/install-packages fuzz
	$(FUZZING) $(CARGO) build $(FUZZ) --bins

# The cost of posting and polling, beside both interfaces of libmlx5 and beside UCX.
bench:
	@scripts/install-packages bench
	$(COST)

# Measures, and rewrites the tables and the chart of docs/reference/performance.md. It wants a quiet machine.
figures:
	@scripts/install-packages bench
	@mkdir -p "$(TARGET_DIR)"
	$(COST) --emulated --instructions --seconds 2 --chart "$(CURDIR)/docs/reference/cost.svg" >"$(TARGET_DIR)/figures.md"
	sed -i -e '/<!-- figures -->/r $(TARGET_DIR)/figures.md' -e '/<!-- figures -->/,/<!-- end -->/{//!d}' docs/reference/performance.md

test-budgets:
	@scripts/install-packages bench
	$(COST) --check-budgets

budgets:
	@scripts/install-packages bench
	$(COST) --write-budgets

c-library:
	$(CARGO) build --locked --release -p mlx5-direct-capi -p mlx5-direct-verbs

# The C interface, under PREFIX. With FROM, it takes the libraries in that folder and builds nothing.
install: $(if $(FROM),,c-library)
	scripts/install-c "$(or $(FROM),$(TARGET_DIR)/release)"

# A tarball and a Debian package in target/dist, for those who have no Rust. FROM is as for `install`.
dist:
	@scripts/install-packages dist
	$(if $(FROM),,$(CARGO) build --locked --release -p mlx5-direct-cli -p mlx5-direct-capi -p mlx5-direct-verbs)
	scripts/dist "$(or $(FROM),$(TARGET_DIR)/release)" "$(TARGET_DIR)/dist"

# Both in use, the package in a new root.
test-dist: dist
	@scripts/install-packages test-dist
	scripts/test-dist "$(TARGET_DIR)/dist"

header:
	REWRITE_HEADER=1 $(CARGO) test --locked -p mlx5-direct-capi --test c the_committed_header
