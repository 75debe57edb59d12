# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as jax==0.10.2.
PINS ?=

# CUDA 13 needs driver 580 and compute capability 7.5.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$2 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')
comma := ,
EXTRAS = test,lint,docs$(if $(CUDA),$(comma)$(CUDA))
NATIVE_SOURCES = $(shell find xla_ffi -type f)
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install
PYTEST = $(BIN)/pytest -n auto --maxprocesses 16 $(if $(CUDA),--gpu)

.PHONY: example test test-full lint docs benchmarks dist install clean

example: install
	$(BIN)/python examples/train_digits.py

test: install
	$(PYTEST)

# With no GPU, `make test` runs a sample of the cases. This runs them all.
test-full: install
	$(PYTEST) --cases all

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES) $(shell find jax_cudnn_ops -name "*.cu*") tests/support/*.h

docs: install
	$(BIN)/mkdocs build --strict

benchmarks: install
	$(BIN)/python -m benchmarks

# The sdist, and from it a wheel with the manylinux tag that it earns on this system.
dist:
	rm -rf dist build/release
	$(PYTHON) -m venv build/release
	build/release/bin/pip install auditwheel 'build[uv]' patchelf
	build/release/bin/python -m build --installer uv --outdir build/release/dist
	PATH="$(CURDIR)/build/release/bin:$$PATH" auditwheel repair --wheel-dir dist build/release/dist/*.whl
	cp build/release/dist/*.tar.gz dist

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml CMakeLists.txt $(NATIVE_SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or later is needed. Name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[$(EXTRAS)]' $(PINS)
	touch $@

clean:
	rm -rf $(VENV) build dist site
