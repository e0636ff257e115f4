PYTHON ?= python3
VENV ?= .venv
TENSORFLOW_VENV ?= .venv-tensorflow
OLD_TENSORFLOW_VENV ?= .venv-old-tensorflow
TORCH_VENV ?= .venv-torch
LIBRARIES_VENV ?= .venv-libraries
LOWEST_PYTHON ?= $(or $(shell .ci/pythons 3.10),python3.10)
PACKAGING_PYTHONS ?= $(shell .ci/pythons 3.10 3.11 3.12 3.13)
LOWEST_VENV ?= .venv-lowest
# The path of uv, to install with it and not with pip.
UV ?=
# As pip does. Where Python may not write bytecode, each import would compile anew.
export UV_COMPILE_BYTECODE ?= 1
# With SLOW=1, each test target also runs its tests that are marked `slow`.
ifdef SLOW
export PYTEST_ADDOPTS += -m "not packaging and not download"
endif

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TENSORFLOW_ALONE := $(TENSORFLOW_VENV)/.installed-tensorflow-alone
TENSORFLOW_INSTALLED := $(TENSORFLOW_VENV)/.installed-with-tensorflow
OLD_TENSORFLOW_INSTALLED := $(OLD_TENSORFLOW_VENV)/.installed-with-tensorflow
TORCH_ALONE := $(TORCH_VENV)/.installed-torch-alone
TORCH_INSTALLED := $(TORCH_VENV)/.installed-with-torch
LIBRARIES_INSTALLED := $(LIBRARIES_VENV)/.installed-with-libraries
LOWEST_INSTALLED := $(LOWEST_VENV)/.installed-lowest
DEMO := build/demo
FUZZ_SECONDS ?= 60
TENSORFLOW_JOBS ?= 2
TENSORFLOW_PACKAGES := psutil pytest 'tensorflow-cpu==2.22.*'
TORCH_PACKAGES := accelerate keras lightning peft pytest pytest-xdist transformers
LIBRARY_PACKAGES := accelerate datasets gpytorch lightning opacus peft pyro-ppl pytest sentence-transformers \
    stable-baselines3 torch_geometric transformers

pip_into = $(1)/bin/python -m pip install --quiet --disable-pip-version-check
install_into = $(if $(UV),$(UV) pip install --quiet --python $(1)/bin/python,$(call pip_into,$(1)))

.PHONY: bench demo fuzz test test-lowest test-old-tensorflow test-packaging test-tensorflow lint docs protos
.PHONY: test-all test-blind test-gpu test-libraries test-torch test-torch-downloads simulator
.PHONY: install install-frameworks install-libraries install-lowest install-tensorflow install-torch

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
	$(BIN)/pytest -n auto --dist loadfile

# One target at a time, even with -j: each editable install compiles the C modules in the checkout.
test-all:
	$(MAKE) -j 1 SLOW=1 test test-tensorflow test-torch test-libraries test-blind test-lowest test-old-tensorflow \
	    test-packaging fuzz

test-blind: $(TENSORFLOW_INSTALLED) $(TORCH_INSTALLED) $(LIBRARIES_INSTALLED)
	OMP_NUM_THREADS=1 $(LIBRARIES_VENV)/bin/python -m benchmarks.blind.score_fixes libraries
	OMP_NUM_THREADS=1 $(TENSORFLOW_VENV)/bin/python -m benchmarks.blind.score_fixes tensorflow
	$(TENSORFLOW_VENV)/bin/python -m benchmarks.blind.score_recorder
	OMP_NUM_THREADS=1 $(TORCH_VENV)/bin/python -m benchmarks.blind.score_recorder benchmarks/blind/torch_programs
	$(TENSORFLOW_VENV)/bin/python -m benchmarks.blind.score_replays tensorflow
	$(TORCH_VENV)/bin/python -m benchmarks.blind.score_replays torch
	$(LIBRARIES_VENV)/bin/python -m benchmarks.blind.score_replays libraries
	$(TENSORFLOW_VENV)/bin/python -m benchmarks.blind.score_observing tensorflow
	$(TORCH_VENV)/bin/python -m benchmarks.blind.score_observing torch
	$(TORCH_VENV)/bin/python -m benchmarks.blind.score_large
	OMP_NUM_THREADS=1 $(TENSORFLOW_VENV)/bin/python -m benchmarks.blind.score_spikes tensorflow
	OMP_NUM_THREADS=1 $(TORCH_VENV)/bin/python -m benchmarks.blind.score_spikes torch

# The tests that lean on the libraries. The others try dumpdb's own logic on more dumps.
# DuckDB 1.5 takes quadratic time to walk a chain, so that one of 100,000 nodes would take many minutes.
# The newest dump of all dtypes holds three that need ml_dtypes 0.5.
LOWEST_TESTS := analysis/test_diff analysis/test_why_in_stock_duckdb cli/test_analyzer_commands \
    cli/test_commands cli/test_commands_on_debugger_v2 cli/test_long_answers cli/test_start_up compat/test_compat \
    formats/test_compiled formats/test_protos formats/test_statistics indexing/test_cluster listening/test_dump \
    listening/test_listen listening/test_watches project/test_docs \
    project/test_old_libraries project/test_released_interface query/test_export query/test_gradients \
    report/test_report sources/test_archives sources/test_gcs sources/test_remote sql/test_cases store/test_store \
    test_api
test-lowest: $(LOWEST_INSTALLED)
	$(LOWEST_VENV)/bin/pytest -n auto --dist loadfile $(LOWEST_TESTS:%=tests/%.py) \
	    --deselect 'tests/sql/test_cases.py::test_case[long_chain-' \
	    --deselect 'tests/cli/test_analyzer_commands.py::test_strings_and_handles_have_no_counts[dtypes-object]'

test-packaging: $(INSTALLED)
	PACKAGING_PYTHONS='$(PACKAGING_PYTHONS)' $(BIN)/pytest -v -m packaging tests/project/test_packaging.py

# A process for each file, or for each quoted list of files: eager execution is global to TensorFlow, and the
# recorder's tests fork, which is safe only while the process has run no op. Status 5 says that all tests of a file are slow.
test_each_file = printf '%s\n' $(2) | xargs -L 1 -P $(TENSORFLOW_JOBS) sh -c \
    'report=$$($(1)/bin/python -m pytest "$$0" "$$@" 2>&1); status=$$?; printf "%s\n" "$$report"; [ $$status = 5 ] || exit $$status'

# These neither fork nor leave a global setting changed, so they share one import of TensorFlow.
SHARING_FILES := $(patsubst %,tests/with_tensorflow/test_%.py,causes debugger_v2 diff differential follow listen protos writers)
# The recorder's tests take longest, so they start first.
RECORDER_FILES := $(wildcard tests/with_tensorflow/test_recorder_*.py)
OTHER_FILES := $(filter-out $(SHARING_FILES) $(RECORDER_FILES),$(wildcard tests/with_tensorflow/test_*.py))
test-tensorflow: $(TENSORFLOW_INSTALLED)
	$(call test_each_file,$(TENSORFLOW_VENV),$(RECORDER_FILES) '$(SHARING_FILES)' $(OTHER_FILES))

test-old-tensorflow: $(OLD_TENSORFLOW_INSTALLED)
	PYTEST_ADDOPTS="$$PYTEST_ADDOPTS -k 'not finite_loss'" && export PYTEST_ADDOPTS && \
	    $(call test_each_file,$(OLD_TENSORFLOW_VENV),$(addprefix tests/with_tensorflow/test_recorder_,loops.py verdicts.py))

test-torch: $(TORCH_INSTALLED)
	$(TORCH_VENV)/bin/pytest -n auto --dist worksteal tests/with_torch
	$(TORCH_VENV)/bin/pytest -n auto tests/with_torch/gpu

# One process, since importing the libraries takes longer than most of the tests.
test-libraries: $(LIBRARIES_INSTALLED)
	$(LIBRARIES_VENV)/bin/pytest tests/with_libraries

# The tests that test-torch runs on a simulated device, on real CUDA. That needs a CUDA build of PyTorch.
test-gpu: $(TORCH_INSTALLED)
	$(TORCH_VENV)/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU.")'
	DUMPDB_REAL_GPU=1 $(TORCH_VENV)/bin/pytest tests/with_torch/gpu

# Builds the simulated device ahead. Otherwise its first test does.
simulator: $(TORCH_ALONE)
	$(TORCH_VENV)/bin/python -m tests.with_torch.gpu.building

test-torch-downloads: $(TORCH_INSTALLED)
	$(TORCH_VENV)/bin/pytest -m download tests/with_torch

# FUZZ_SECONDS is for each target; FUZZ_TARGETS names some of them.
fuzz: $(INSTALLED)
	$(call install_into,$(VENV)) --editable '.[fuzz]'
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

bench: $(TENSORFLOW_INSTALLED) $(TORCH_INSTALLED)
	$(TENSORFLOW_VENV)/bin/python -m benchmarks.run --torch-python $(TORCH_VENV)/bin/python $(BENCH_ARGS)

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
# The frameworks without dumpdb. This builds nothing in the checkout, so it may overlap another install.
install-frameworks: $(TENSORFLOW_ALONE) $(TORCH_ALONE)
install-libraries: $(LIBRARIES_INSTALLED)
install-lowest: $(LOWEST_INSTALLED)
install-tensorflow: $(TENSORFLOW_INSTALLED)
install-torch: $(TORCH_INSTALLED)

# Only an environment that this rule made is cleared, since VENV may name any directory.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(VENV)
	$(call install_into,$(VENV)) --editable '.[dev]'
	@touch $@

# TensorFlow has an environment to itself, so that every other test shows that dumpdb works without it.
$(TENSORFLOW_ALONE): pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(TENSORFLOW_VENV)
	$(call install_into,$(TENSORFLOW_VENV)) $(TENSORFLOW_PACKAGES)
	@touch $@

$(TENSORFLOW_INSTALLED): $(TENSORFLOW_ALONE)
	$(call install_into,$(TENSORFLOW_VENV)) --editable . $(TENSORFLOW_PACKAGES)
	@touch $@

# The oldest TensorFlow that the recorder supports, with a Keras of its time. It has no build for Python 3.13.
$(OLD_TENSORFLOW_INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(OLD_TENSORFLOW_VENV)
	$(call install_into,$(OLD_TENSORFLOW_VENV)) --editable . pytest 'tensorflow-cpu==2.16.*' 'keras==3.3.*'
	@touch $@

# PyTorch itself always by pip: uv does not read pip's configuration, which may offer a build without CUDA.
$(TORCH_ALONE): pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(TORCH_VENV)
	$(call pip_into,$(TORCH_VENV)) 'torch==2.13.0'
	$(call install_into,$(TORCH_VENV)) $(TORCH_PACKAGES)
	@touch $@

$(TORCH_INSTALLED): $(TORCH_ALONE)
	$(call install_into,$(TORCH_VENV)) --editable . $(TORCH_PACKAGES)
	@touch $@

$(LIBRARIES_INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(LIBRARIES_VENV)
	$(call pip_into,$(LIBRARIES_VENV)) 'torch==2.13.0'
	$(call install_into,$(LIBRARIES_VENV)) --editable . $(LIBRARY_PACKAGES)
	@touch $@

# Always by uv, since pip downloads release after release of the test tools to find those that fit.
$(LOWEST_INSTALLED): pyproject.toml .ci/lowest.py
	$(LOWEST_PYTHON) -m venv $(if $(wildcard $@),--clear) $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/python .ci/lowest.py > $(LOWEST_VENV)/lowest.txt
	$(if $(UV),,$(call pip_into,$(LOWEST_VENV)) uv)
	$(or $(UV),$(LOWEST_VENV)/bin/uv) pip install --quiet --python $(LOWEST_VENV)/bin/python --editable '.[dev]' \
	    --constraint $(LOWEST_VENV)/lowest.txt --build-constraint $(LOWEST_VENV)/lowest.txt
	@touch $@
