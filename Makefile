PYTHON ?= python3
VENV ?= .venv
TENSORFLOW_VENV ?= .venv-tensorflow

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TENSORFLOW_INSTALLED := $(TENSORFLOW_VENV)/.installed-with-tensorflow
DEMO := build/demo
FUZZ_SECONDS ?= 60

.PHONY: bench demo fuzz test test-packaging test-tensorflow lint docs protos install

demo: export DUMPDB_DB := $(DEMO)/dump.duckdb
demo: $(INSTALLED)
	@rm -rf $(DEMO) && mkdir -p $(DEMO)
	tar -xzf examples/train.tar.gz -C $(DEMO)
	$(BIN)/dumpdb ingest $(DEMO)/train
	@printf '\nThe first tensor that holds a NaN:\n'
	$(BIN)/dumpdb find has_nan --first 1
	@printf '\nThat tensor and all that feeds it, in microseconds since the first tensor of its run:\n'
	$(BIN)/dumpdb sql - < examples/first_nan_inputs.sql
	@printf '\nThe cause:\n'
	$(BIN)/dumpdb why

test: $(INSTALLED)
	$(BIN)/pytest -n auto

test-packaging: $(INSTALLED)
	$(BIN)/pytest -v -m packaging tests/test_packaging.py

# A process for each file, since eager execution and the kind of control flow are global to TensorFlow.
test-tensorflow: $(TENSORFLOW_INSTALLED)
	for file in tests/with_tensorflow/test_*.py; do $(TENSORFLOW_VENV)/bin/python -m pytest $$file || exit 1; done

# FUZZ_SECONDS is for each target; FUZZ_TARGETS names some of them.
fuzz: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[fuzz]'
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

bench: $(TENSORFLOW_INSTALLED)
	$(TENSORFLOW_VENV)/bin/python -m benchmarks.run $(BENCH_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

protos: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -I protos --include_imports --descriptor_set_out=protos/dumpdb.binpb protos/*.proto

install: $(INSTALLED)

# Only an environment that this rule made is cleared, since VENV may name any directory.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

# TensorFlow has an environment to itself, so that every other test shows that dumpdb works without it.
$(TENSORFLOW_INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(TENSORFLOW_VENV)
	$(TENSORFLOW_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable . psutil pytest 'tensorflow-cpu==2.22.*'
	@touch $@
