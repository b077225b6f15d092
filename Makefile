# Every target sets up what it needs in .venv. "make help" lists them.
PYTHON ?= python3
PORT ?= 8000
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/opferry

export PATH := $(CURDIR)/.venv/bin:$(PATH)
python := .venv/bin/python
install := $(python) -m pip install --disable-pip-version-check --quiet -c constraints.txt
# Without isolation, a changed C++ file is rebuilt alone, and offline.
editable := $(install) --no-build-isolation -e
pytest := OMP_NUM_THREADS=1 $(python) -m pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)
sphinx := $(python) -m sphinx -W -c . -d _build/doctrees docs _build/html $(SPHINX_ARGS)
torch_tag := import sys, torch; print(torch.__version__, sys.implementation.cache_tag, sep='-')
wheels := $(CACHE)/wheels/torch-$$($(python) -c "$(torch_tag)")
native_sources := CMakeLists.txt $(shell find src/native -type f)

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.NOTPARALLEL:
.PHONY: help html tutorial serve test test-slow test-models test-zoo test-site test-package lint \
	wheel extensions extension-wheels coverage models runtimes benchmarks clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

html: .venv/docs .venv/native ## Run every tutorial and build the site in _build/html
	@rm -f _build/tutorials.xml
	$(sphinx)
	@$(python) docs/_ext/tutorials.py _build/tutorials.xml

tutorial: .venv/docs .venv/native ## Rebuild the site, running one tutorial: NAME=plot_variance
	@rm -f _build/tutorials.xml
	@pattern=$$($(python) docs/_ext/tutorials.py --pattern "$$NAME") && \
		$(sphinx) -D "sphinx_gallery_conf.filename_pattern=$$pattern"
	@$(python) docs/_ext/tutorials.py _build/tutorials.xml --only "$$NAME"

serve: _build/html/index.html ## Serve the site on this machine: PORT=8000
	$(python) -m http.server --bind 127.0.0.1 --directory _build/html $(PORT)

test: .venv/test .venv/native ## Run the tests
	$(pytest) -m "not (slow or models or site or package or zoo)"

test-slow: .venv/test .venv/native ## Run the long sweeps and soaks
	$(pytest) -m "slow and not site"

test-models: .venv/test .venv/native ## Test the check on pretrained models, which it downloads
	$(pytest) -m models tests/models

test-zoo: .venv/test .venv/native ## Export a few whole models of other packages; needs micromamba
	OMP_NUM_THREADS=1 benchmarks/zoo/python -m pytest -m zoo tests/zoo $(PYTEST_ARGS)

test-site: .venv/test .venv/native _build/html/index.html ## Test the built site and its downloads; needs Chromium
	$(pytest) -m site tests/site

test-package: .venv/test .venv/wheel-tools ## Install from a wheel and from the sdist, and test each
	$(pytest) -n 0 -m package tests/package

wheel: .venv/wheel-tools ## Build the sdist and a manylinux_2_28 wheel in dist; needs Linux
	.ci/wheel dist

lint: .venv/test ## Run ruff and mypy
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy

extensions: extension-wheels ## Install the peers: torch-scatter, torch-cluster (compiled once), PyOp
	@$(install) --no-deps --force-reinstall "$(wheels)"/*.whl
	@$(install) onnxruntime-extensions

# It changes nothing in .venv, so CI runs it beside other targets.
extension-wheels: .venv/docs
	@set -e; wheels="$(wheels)"; for package in torch_scatter torch_cluster; do \
		ls "$$wheels"/$$package-*.whl >/dev/null 2>&1 || { \
			echo "Compiling $$package, which takes several minutes."; \
			FORCE_ONLY_CPU=1 CXXFLAGS=-g0 $(python) -m pip wheel --quiet --no-build-isolation \
				--no-deps --no-cache-dir -c constraints.txt -w "$$wheels" $$package; }; \
	done

coverage: .venv/test .venv/native ## Sweep PyTorch's operator table and rewrite docs/coverage.csv
	$(python) benchmarks/coverage.py $(ARGS)

models: .venv/test .venv/native ## Export the zoo three ways and rewrite docs/models.csv
	benchmarks/zoo/python benchmarks/zoo/run.py $(ARGS)

runtimes: .venv/test .venv/native .venv/runtimes/installed ## Run exports on other runtimes; needs npm
	$(python) benchmarks/runtimes/run.py $(ARGS)
	$(python) benchmarks/runtimes/transformer_tools.py $(filter --update,$(ARGS))

benchmarks: .venv/test .venv/native extensions ## Measure speed and rewrite the tables in docs
	$(python) benchmarks/native.py
	$(python) benchmarks/python_kernels.py
	$(python) benchmarks/export_cost.py
	benchmarks/zoo/python benchmarks/run_cost.py
	$(python) benchmarks/loops_and_resizing.py
	$(python) benchmarks/export_memory.py
	$(python) benchmarks/branching_cost.py
	benchmarks/zoo/python benchmarks/zoo/speed.py
	benchmarks/zoo/python benchmarks/zoo/export_time.py

clean: ## Remove what was built, but keep .venv
	rm -rf _build docs/auto_* docs/generated

_build/html/index.html:
	$(MAKE) html

.venv/tools: pyproject.toml constraints.txt
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || { \
		echo "No C++ compiler was found, and the plugin needs one. Install GCC or Clang"; \
		echo "(Debian and Ubuntu: apt install g++), or name yours: make html CXX=clang++"; exit 1; } >&2
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('opferry needs Python 3.11 or later: make html PYTHON=python3.11')"
	@echo "Creating the environment in .venv."
	@test -x $(python) || $(PYTHON) -m venv .venv
	@$(install) cmake cmeel-eigen ninja numpy scikit-build-core setuptools wheel
	@touch $@

.venv/wheel-tools: .venv/tools
	@$(install) auditwheel build patchelf ziglang
	@touch $@

.venv/docs: .venv/tools
	@echo "Building the plugin and installing PyTorch and Sphinx, which takes a few minutes."
	@$(editable) ".[docs]"
	@touch $@ .venv/native

.venv/test: .venv/docs
	@echo "Installing what the tests need."
	@$(editable) ".[test]"
	@touch $@

# In folders of their own, since ONNX Runtime 1.20 must not replace the project's.
.venv/runtimes/installed: | .venv/tools
	@echo "Installing OpenVINO, tract, OpenCV, ONNX Runtime 1.20 and onnxruntime-web."
	@$(install) --no-deps --upgrade --target $(@D)/pip openvino==2026.5.1 tract==0.23.9 \
		opencv-python-headless==5.1.0.95
	@$(install) --no-deps --upgrade --target $(@D)/ort-1.20 onnxruntime==1.20.1
	@npm install --silent --no-save --ignore-scripts --prefix $(@D) onnxruntime-web@1.31.1
	@touch $@

.venv/native: $(native_sources) | .venv/docs
	@echo "Rebuilding the plugin."
	@$(editable) . --no-deps
	@touch $@
