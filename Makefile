# Each target first sets up what it needs in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
# Three keep two cores busy, since the tests on the cluster mostly wait.
WORKERS ?= 3
BIN := .venv/bin
CUDA := .venv/cuda
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# pip would compile on one core, and the libraries' tests too. Like pip, this passes over files that fail.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib ssl3d || true

.PHONY: demo install test test-cuda lint

demo: install
	$(BIN)/python launchers/grid.py --ablation quick --launcher local

install: .venv/installed

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses $(WORKERS) -ra $(ARGS)

# PyPI's CUDA build of torch and its Triton, on fake devices. It needs no GPU and no driver.
test-cuda: $(CUDA)/installed
	$(CUDA)/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist=load -ra -m "not gpu" \
		tests/pretend_gpu tests/geometry/test_triton.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing ssl3d and its libraries into .venv, which takes a few minutes the first time."
	$(INSTALL) .
	@$(COMPILE)
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@$(COMPILE)
	touch $@ .venv/installed

# `===` rules out a local version such as +cpu. All other packages are borrowed from .venv.
$(CUDA)/installed: .venv/installed-dev
	$(BIN)/python -m venv $(CUDA)
	$(CUDA)/bin/python -m pip install --quiet --no-compile $$(sed -n 's/^torch==/torch===/p' constraints.txt)
	echo $(abspath .venv)/lib/python3.*/site-packages > $$(echo $(CUDA)/lib/python3.*/site-packages)/borrowed.pth
	$(CUDA)/bin/python -c "import torch; assert torch.backends.cuda.is_built()"
	touch $@
