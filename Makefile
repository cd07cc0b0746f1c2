PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(sort $(shell find api codelets kernels runtime -name '*.py' -o -name '*.toml' -o -path '*/assets/*'))
# A strict editable install links each source file, so it is redone when the list of them changes.
STAMP := $(firstword $(shell echo $(SOURCES) | cat - pyproject.toml | cksum))
INSTALL := $(BIN)/python -m pip install --quiet --config-settings editable_mode=strict --editable

# Tests and benchmarks start many processes, and each would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test architectures lint bench gpu clean

demo: .venv/core-$(STAMP)
	$(BIN)/startile demo

test: .venv/dev-$(STAMP)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

architectures: .venv/dev-$(STAMP)
	PYTHONPATH=tests $(BIN)/python -m architectures $(KINDS)

lint: .venv/dev-$(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: export CUDA_VISIBLE_DEVICES =
bench: .venv/dev-$(STAMP)
	$(INSTALL) '.[peers]'
	$(BIN)/python benchmarks/suite.py
	$(BIN)/python benchmarks/ragged.py
	$(BIN)/python benchmarks/flex.py
	$(BIN)/python benchmarks/cache.py
	$(BIN)/python benchmarks/cache_accuracy.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/jax_calls.py
	$(BIN)/python benchmarks/metg.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/factorisation.py
	$(BIN)/python benchmarks/prediction.py
	$(BIN)/python benchmarks/policies.py
	$(BIN)/python benchmarks/many_cores.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/cluster_protocols.py
	$(BIN)/python benchmarks/cluster_replay.py
	$(BIN)/python benchmarks/cluster_scaling.py
	$(BIN)/python benchmarks/tracing.py
	$(BIN)/python benchmarks/report_page.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/saved_inputs.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/photonic.py
	$(BIN)/python benchmarks/photonic_tolerance.py
	$(BIN)/python benchmarks/cuda_resources.py
	$(BIN)/python benchmarks/cuda_host.py

# This one installs nothing: it uses the CuPy, numba-cuda and PyTorch that the machine has.
gpu:
	$(PYTHON) tests/on_gpu.py $(PARTS)

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Startile needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/core-$(STAMP): | $(BIN)/pip
	rm -f .venv/core-* .venv/dev-*
	$(INSTALL) .
	touch $@

.venv/dev-$(STAMP): | $(BIN)/pip
	rm -f .venv/core-* .venv/dev-*
	$(INSTALL) '.[dev]'
	touch $@ .venv/core-$(STAMP)
