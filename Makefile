# docs/development.md describes each target.

BIN := .venv/bin
UV ?= uv
# The tests start thousands of interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help setup setup-venv setup-kubelets setup-check setup-kernels require-root demo cluster-up cluster-down \
	kind-up kind-down lint check test test-all test-host test-kernels test-faults soak bench generate lock

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

setup: ## Install the system packages and .venv; leaves .venv/bin/fleetprof
	@tools/setup

setup-kubelets: ## Also install what the local cluster's nodes and the image's build need
	@tools/setup --with-kubelets

setup-venv:
	@tools/setup --venv-only

setup-check:
	@tools/setup --for-check

setup-kernels:
	@tools/setup --with-qemu

require-root:
	@tools/require-root $(MAKECMDGOALS)

# Where the nodes' packages can't be had, these two say so and use the control plane alone.
demo: require-root setup ## Run two policies on a throwaway cluster and show their verdicts
	@tools/setup --with-kubelets || true
	@exec $(BIN)/python -m tools.demo

cluster-up: require-root setup ## Start two kubelets with the chart (CGROUP_ROOT=/PATH: an agent for this host)
	@$(if $(CGROUP_ROOT),,tools/setup --with-kubelets || true)
	@exec $(BIN)/python -m tools.localcluster up $(if $(CGROUP_ROOT),--cgroup-root '$(CGROUP_ROOT)')

cluster-down: require-root ## Stop the local cluster and remove .cluster/
	@if [ -d .cluster ]; then $(BIN)/python -m tools.localcluster down; else echo "No cluster is up."; fi

kind-up: setup-venv ## Start a kind cluster with this checkout's image and chart
	@exec $(BIN)/python -m tools.kind up

kind-down: setup-venv ## Delete the kind cluster
	@exec $(BIN)/python -m tools.kind down

lint: setup-venv ## Check style, formatting, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

check: setup-check ## Lint, and run the tests that need neither root nor a cluster
	@tools/test check

test: setup-kernels ## Run all that CI runs: lint, and all but the slow tests of the tools
	@tools/test

test-all: setup-kernels ## The same with those tests
	@TESTS='slow or not slow' tools/test

test-host: setup ## Run the tests on this machine's kernel (ARGS= goes to pytest)
	$(BIN)/python -m pytest $(ARGS)

test-kernels: setup-kernels ## Run the BPF tests on Debian's kernels under QEMU (ARGS= goes to pytest)
	$(BIN)/python -m tools.kernels $(ARGS)

test-faults: require-root setup ## Run the long form of the fault suite (SEEDS="1 2" picks schedules)
	$(if $(SEEDS),FLEETPROF_FAULT_SEEDS='$(SEEDS)') $(BIN)/python -m pytest tests/faults -m slow $(ARGS)

soak: require-root setup ## See whether memory and descriptors stay flat for 30 minutes (ARGS=--minutes=N)
	$(BIN)/python -m tests.faults.soak $(ARGS)

bench: require-root setup ## Run the benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

generate: setup ## Regenerate crds/, the protocol's Python code and docs/reference/
	$(BIN)/python -m tools.generate

lock: ## Bring the two locks in line with pyproject.toml (needs uv; ARGS=--upgrade for new versions)
	@command -v $(UV) >/dev/null || { echo "make lock needs uv: install it, or set UV=/path/to/uv" >&2; exit 1; }
	$(UV) pip compile pyproject.toml --extra dev --universal --python-version 3.11 --generate-hashes \
		--no-header --native-tls --quiet --output-file requirements-dev.lock $(ARGS)
	$(UV) pip compile pyproject.toml --constraints requirements-dev.lock --universal --python-version 3.11 \
		--generate-hashes --no-header --no-annotate --native-tls --quiet --output-file requirements.lock
