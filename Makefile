# Each target installs what it needs into .venv.
#
#   make test                   run every test
#   make lint                   ruff, mypy and import-linter
#   make demo [RATINGS=file]    train a recommender on MovieLens, or on your own CSV
#   make bench [ONLY=names]     compare with the stock coordinator
#   make chaos [CHAOS=flags]    train through 102 random faults
#   make test-bazel             run the core tests and one cluster test under Bazel
#   make test-install           run the README's example from a wheel and from a git URL
#   make clean                  remove caches and build output; keeps .venv and .tools

PYTHON ?= python3
BIN := .venv/bin

BAZEL_VERSION := 7.7.1
BAZEL_PREFIX := .tools/bazel-$(BAZEL_VERSION)
BAZEL_TARGETS ?= //:core_tests //:runtime/test_calls

# The path reaches the recipe through the environment, so neither make nor the shell interprets it.
override RATINGS := $(value RATINGS)
export RATINGS

.PHONY: test lint demo bench chaos test-bazel test-install clean
# Targets share one environment, and the tests are sensitive to load.
.NOTPARALLEL:

test: .venv/.dev-installed
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/.demo-installed
	$(BIN)/python examples/movielens.py $${RATINGS:+--ratings "$$RATINGS"}

bench: .venv/.dev-installed
	$(BIN)/python -m benchmarks $(ONLY)

chaos: .venv/.dev-installed
	$(BIN)/python -m benchmarks.chaos $(CHAOS)

ifeq ($(shell command -v bazel),)
test-bazel: $(BAZEL_PREFIX)/.installed
BAZEL := JAVA_HOME="$$PWD/$(BAZEL_PREFIX)/lib/jvm" $(BAZEL_PREFIX)/bin/bazel
else
BAZEL := bazel
endif

# Bazel runs tests with the first python3 on PATH. --batch leaves no server behind.
test-bazel: .venv/.dev-installed
	PATH="$$PWD/$(BIN):$$PATH" $(BAZEL) --batch test --config=offline $(BAZEL_TARGETS)

test-install: .venv/.dev-installed
	tools/check_install.sh $(BIN)/python

clean:
	rm -rf build dist *.egg-info bazel-* .hypothesis .import_linter_cache .mypy_cache \
		.pytest_cache .ruff_cache
	find psclient examples benchmarks tools -name __pycache__ -prune -exec rm -rf {} +

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo-installed: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[demo]'
	@touch $@

.venv/.dev-installed: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.demo-installed

$(BAZEL_PREFIX)/.installed:
	@command -v micromamba >/dev/null || { \
		echo "Neither bazel nor micromamba is on PATH. Install Bazel $(BAZEL_VERSION)," \
			"or micromamba so that make can fetch it." >&2; exit 1; }
	@case "$$PWD" in *" "*) echo "conda-forge's Bazel cannot run from a path with spaces." \
		"Move the checkout, or put bazel on PATH." >&2; exit 1;; esac
	rm -rf $(BAZEL_PREFIX)
	micromamba create --yes --quiet --prefix "$$PWD/$(BAZEL_PREFIX)" \
		--override-channels --channel conda-forge bazel=$(BAZEL_VERSION)
	@touch $@
