PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# By default xdist leaves the files with the fewest tests until last, and those take the longest.
BY_FILE := --dist loadfile --no-loadscope-reorder

# Tests start hundreds of processes, which would each compile what they import if caching were off.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-full collect lint types docs bench

demo: $(READY)
	$(BIN)/python examples/demo.py

# The tests that start no process. tests/conftest.py skips the others.
quick: $(READY)
	$(BIN)/pytest -q -n 2 $(BY_FILE) --quick

# Three workers keep two cores busy, since a test often waits for a timer or a process.
test: $(READY)
	$(MAKE) --no-print-directory -j 2 collect lint
	$(BIN)/pytest -q -n 3 $(BY_FILE)

# Also the suites that need Ray, Kubernetes, a peer, a browser or minutes of time.
test-full: test
	$(BIN)/pip install -q -e ".[ray]" jax "pyright[nodejs]" catboost keras mlflow-skinny
	$(BIN)/pytest -q -m full

# Compiles the tests and their imports once, and not in each worker. The run reports any error.
collect: $(READY)
	-$(BIN)/pytest --collect-only > /dev/null

lint: types docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types: $(READY)
	$(BIN)/mypy

# The manual as a site, in site/. A broken link or a page that is not in mkdocs.yml fails it.
docs: $(READY)
	$(BIN)/mkdocs build

bench: $(READY)
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(SUITES)

# uv is several times as quick as pip, but reads none of its settings. So it is given pip's folders
# of wheels, and pip takes over where it fails, as behind a mirror. Modules compile on first import.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile uv
	$(BIN)/uv pip install -q --python $(BIN)/python -r requirements-dev.txt \
		$$($(BIN)/pip config list | sed -n "s/.*find-links='\(.*\)'/--find-links \1/p") \
		|| $(BIN)/pip install -q --no-compile -r requirements-dev.txt
	touch $@
