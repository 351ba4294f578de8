PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: setup reproduce test test-fast lab redraw lock

setup: $(READY)

# --no-deps, because the lock file lifts a pin of torchattacks' that would exclude JupyterLab 4.
$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-deps -r requirements.lock
	$(BIN)/python -m pip install --no-deps --no-build-isolation -e .
	touch $@

# For example: make reproduce ARGS="table_s1 --profile cpu"
reproduce: $(READY)
	$(BIN)/reit reproduce $(ARGS)

# The tests' models are too small to gain from threads, so two workers take one each.
test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder \
		--nbval tests notebooks/tutorials

# For use while editing: no kernel, no other process and no compiler.
test-fast: $(READY)
	$(BIN)/ruff check .
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow" $(ARGS)

lab: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab $(ARGS)

# After editing a notebook's .py: its .ipynb, figures/, the shipped tables and the tables of claims.
redraw: $(READY)
	$(BIN)/python tools/redraw.py $(ARGS)

# Needs uv. JupyterLab asks for rfc3987-syntax and its parser lark, but runs without them, and with
# them every process that opens a notebook takes seconds longer to start.
lock:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate \
		--no-emit-package rfc3987-syntax --no-emit-package lark \
		--custom-compile-command "make lock" -o requirements.lock
