# Each target installs what it needs into .venv.
#
#   make test                   run the tests that need no other system, but for the slow ones
#   make test-slow              run those slow ones
#   make test-engines [QUICK=1] run the tests on a real Ray, YARN, Slurm, Kubernetes and others
#   make test-versions [QUICK=1] run tests on older releases of Python, TensorFlow and Keras
#   make lint                   ruff, mypy and import-linter
#   make demo [RATINGS=file]    train a recommender on MovieLens, or on your own CSV
#   make bench [ONLY=names]     compare with TorchRec, the stock coordinator and the last release
#   make chaos [CHAOS=flags]    train through 108 random faults
#   make soak [SOAK=flags]      check that no process grows through 1,000 faults
#   make fuzz [FUZZ=flags]      fuzz the check of the token, and the store's frames
#   make docs                   write docs/api.md from the docstrings, and build the manual
#   make pictures               make the pictures in docs/images; needs Chromium
#   make test-bazel             run the core tests and one cluster test under Bazel
#   make test-install           run the README's example from a wheel and from a git URL
#   make clean                  remove caches and build output; keeps .venv and .tools

PYTHON ?= python3
BIN := .venv/bin

BAZEL_VERSION := 7.7.1
BAZEL_PREFIX := .tools/bazel-$(BAZEL_VERSION)
TORCH_PREFIX := .tools/torch
TFRA_PREFIX := .tools/tfra
TORCHREC_PREFIX := .tools/torchrec
BAZEL_TARGETS ?= //:core_tests //:execution/test_calls

# Tests start many interpreters, and each would otherwise compile psclient again.
unexport PYTHONDONTWRITEBYTECODE

# The path reaches the recipe through the environment, so neither make nor the shell interprets it.
override RATINGS := $(value RATINGS)
export RATINGS

.PHONY: lint docs pictures demo bench chaos soak fuzz clean
.PHONY: test test-slow test-versions test-bazel test-install
.PHONY: test-engines test-ray test-yarn test-slurm test-kubernetes test-others
# Targets share one environment, and the tests are sensitive to load.
.NOTPARALLEL:

PARALLEL_PYTEST := $(BIN)/python -m pytest --numprocesses 2 --no-loadscope-reorder

test: .venv/.dev-installed
	$(PARALLEL_PYTEST) --dist loadfile -m "not slow"

test-slow: .venv/.dev-installed
	$(PARALLEL_PYTEST) --dist worksteal -m slow

ENGINE_TESTS := psclient/tests/engines
PYTEST := $(BIN)/python -m pytest $(if $(QUICK),-m "not slow")

test-engines: test-ray test-yarn test-slurm test-kubernetes test-others

test-ray: .venv/.engines-installed
	PSCLIENT_TEST_ENGINE=ray tools/isolated.sh tools/with_ray.sh \
		$(PYTEST) $(ENGINE_TESTS)/test_engines.py

test-yarn: .venv/.engines-installed
	tools/yarn/install.sh
	PSCLIENT_TEST_ENGINE=yarn tools/isolated.sh tools/yarn/with_yarn.sh \
		$(PYTEST) $(ENGINE_TESTS)/test_engines.py $(ENGINE_TESTS)/test_yarn_proxy.py

test-slurm: .venv/.dev-installed
	tools/slurm/install.sh
	PSCLIENT_TEST_ENGINE=slurm tools/isolated.sh tools/slurm/with_slurm.sh \
		$(PYTEST) $(ENGINE_TESTS)/test_slurm.py

test-kubernetes: .venv/.dev-installed
	tools/kubernetes/install.sh
	PSCLIENT_TEST_ENGINE=kubernetes tools/isolated.sh tools/kubernetes/with_kubernetes.sh \
		$(PYTEST) $(ENGINE_TESTS)/test_kubernetes.py

# PyTorch, Prometheus, Perfetto, MinIO and IPython. Keras would import IPython in every test's
# processes, so it stays out of .venv.
test-others: $(TORCH_PREFIX)/.installed .tools/viewers/.installed .tools/ipython/.installed \
		.tools/minio/.installed
	PSCLIENT_TEST_MINIO=.tools/minio/bin/minio tools/isolated.sh $(PYTEST) $(ENGINE_TESTS)/test_s3.py
	PSCLIENT_TEST_TORCH=$(TORCH_PREFIX)/bin/python tools/isolated.sh \
		$(PYTEST) $(ENGINE_TESTS)/test_engines.py -k pytorch
	PSCLIENT_TEST_VIEWERS=.tools/viewers tools/isolated.sh $(PYTEST) $(ENGINE_TESTS)/test_viewers.py
	PYTHONPATH="$$PWD/.tools/ipython" $(PYTEST) psclient/tests/launch/test_source.py -k notebook

test-versions:
	tools/test_versions.sh $(if $(QUICK),--quick)

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev-installed
	$(BIN)/python tools/api_page.py >.venv/api.md && mv .venv/api.md docs/api.md
	$(BIN)/mkdocs build

pictures: .venv/.dev-installed
	$(BIN)/python -m pip install --quiet --editable '.[pictures]'
	$(BIN)/python tools/pictures.py

demo: .venv/.demo-installed
	$(BIN)/python examples/movielens.py $${RATINGS:+--ratings "$$RATINGS"}

bench: .venv/.dev-installed $(TFRA_PREFIX)/.installed $(TORCHREC_PREFIX)/.installed
	TFRA_PYTHON=$(TFRA_PREFIX)/bin/python TORCHREC_PYTHON=$(TORCHREC_PREFIX)/bin/python \
		$(BIN)/python -m benchmarks $(ONLY)

chaos: .venv/.dev-installed
	$(BIN)/python -m benchmarks.chaos $(CHAOS)

soak: .venv/.dev-installed
	$(BIN)/python -m benchmarks.soak $(SOAK)

FUZZ ?= -max_total_time=300
fuzz: .tools/atheris/.installed
	PYTHONPATH=.tools/atheris $(BIN)/python tools/fuzz_gate.py $(FUZZ)
	PYTHONPATH=.tools/atheris $(BIN)/python tools/fuzz_store.py $(FUZZ)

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

.venv/.engines-installed: .venv/.dev-installed
	$(BIN)/python -m pip install --quiet --editable '.[ray,yarn]'
	@touch $@

.tools/viewers/.installed: tools/install_viewers.sh | .venv/.dev-installed
	tools/install_viewers.sh $(BIN)/python .tools/viewers
	@touch $@

.tools/ipython/.installed: | .venv/.dev-installed
	$(BIN)/python -m pip install --quiet --upgrade --target .tools/ipython ipython
	@touch $@

.tools/atheris/.installed: | .venv/.dev-installed
	$(BIN)/python -m pip install --quiet --upgrade --target .tools/atheris atheris
	@touch $@

.tools/minio/.installed:
	rm -rf .tools/minio
	micromamba create --yes --quiet --prefix "$$PWD/.tools/minio" \
		--override-channels --channel conda-forge minio-server
	@touch $@

# conda-forge's build for CPUs is far smaller than the one on PyPI, which brings CUDA.
$(TORCH_PREFIX)/.installed:
	rm -rf $(TORCH_PREFIX)
	micromamba create --yes --quiet --prefix "$$PWD/$(TORCH_PREFIX)" \
		--override-channels --channel conda-forge python=3.11 'pytorch=*=cpu_generic*'
	@touch $@

# TFRA needs an older TensorFlow, and so Python 3.11 or older. Without it, its rows are skipped.
$(TFRA_PREFIX)/.installed:
	$(PYTHON) -m venv $(TFRA_PREFIX)
	-$(TFRA_PREFIX)/bin/python -m pip install --quiet tensorflow==2.16.2 tf-keras==2.16.0 \
		tensorflow-recommenders-addons==0.8.1
	@touch $@

# TorchRec asks for FBGEMM's build for GPUs, so it is installed without what it asks for.
$(TORCHREC_PREFIX)/.installed:
	rm -rf $(TORCHREC_PREFIX)
	micromamba create --yes --quiet --prefix "$$PWD/$(TORCHREC_PREFIX)" \
		--override-channels --channel conda-forge python=3.13 'pytorch=2.14.1=cpu_mkl*' numpy pip
	$(TORCHREC_PREFIX)/bin/pip install --quiet tensordict torchmetrics==1.0.3 tqdm pyre-extensions
	$(TORCHREC_PREFIX)/bin/pip install --quiet --no-deps fbgemm-gpu-cpu==1.9.0 torchrec==1.9.2
	@touch $@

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
