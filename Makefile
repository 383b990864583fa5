# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/installed

.PHONY: demo test lint bench sanitize

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -c "import torch_npu"
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m benchmarks --csv docs/benchmarks.csv
	$(BIN)/python -m benchmarks.chart docs/benchmarks.csv docs/benchmarks.svg

# Python itself is not instrumented, so the runtime is preloaded and leaks are not reported.
sanitize: $(READY)
	CXX="g++ -fsanitize=address -fno-omit-frame-pointer" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest -q tests/core/test_bridge.py tests/formats tests/kernels/test_blocks.py \
		tests/ops/aten/planned/test_families.py tests/ops/aten/test_layouts.py \
		tests/npu/test_streams.py tests/npu/test_threads.py

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test,libraries,lint]"
	$(BIN)/python -m compileall -q src
	touch $@
