# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/installed

.PHONY: demo test lint bench sanitize test-neon test-torch test-cuda wheel

demo: $(VENV)/minimal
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
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench,triton]"
	$(BIN)/python -m benchmarks --csv docs/benchmarks.csv
	$(BIN)/python -m benchmarks.chart docs/benchmarks.csv docs/benchmarks.svg

# Python itself is not instrumented, so the runtime is preloaded and leaks are not reported.
sanitize: $(READY)
	CXX="g++ -fsanitize=address -fno-omit-frame-pointer" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest -q tests/core/test_bridge.py tests/formats tests/kernels/test_blocks.py \
		tests/kernels/test_weights.py tests/ops/aten/planned/test_frequent.py \
		tests/ops/aten/planned/test_families.py tests/ops/aten/test_layouts.py \
		tests/npu/test_streams.py tests/npu/test_threads.py tests/core/test_host_memory.py \
		tests/triton_backend/test_rules.py tests/triton_backend/test_language.py \
		tests/ops/aten/test_interchange.py $(addprefix tests/npu/graphs/,test_capture.py \
		test_pools.py test_updates.py test_random_programs.py::test_eager_and_captured_runs) \
		$(addprefix tests/distributed/,test_graphs.py test_interrupts.py test_memory_users.py)

# Our kernels as they are compiled for Arm, in an emulator. `make test` has a quick part of this.
test-neon: $(READY)
	_NPU_EMULATOR_PROCESSOR=neon OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -p neon -k "not lesser" \
		tests/kernels tests/ops/aten/planned tests/ops/npu/layers --ignore tests/kernels/test_compiler.py

# make test-torch VERSION=2.10.0 runs the suite on another torch. FROM=pip takes it from pip.
FROM ?= conda-forge
ifeq ($(FROM),conda-forge)  # its Inductor finds headers only in an activated environment
test-torch: export CONDA_PREFIX = $(abspath $(VENV)-$(FROM)-$(VERSION))
endif
test-torch: $(VENV)-$(FROM)-$(VERSION)/torch
	grep -v '^torch==' constraints.txt > $(<D)/constraints.txt
	$(<D)/bin/python -m pip install --quiet --constraint $(<D)/constraints.txt \
		--editable ".[test,triton,libraries]" "torch==$(VERSION)"
	$(<D)/bin/python -c "import torch_npu"
	OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

# make wheel TORCH="2.10.0 2.13.0" writes a wheel to dist/, with a core for each of pip's builds.
TORCH ?= $(shell sed -n 's/^torch==//p' constraints.txt)
wheel: $(TORCH:%=$(VENV)-pip-%/torch)
	rm -rf build/prebuilt
	for made in $(^D); do \
		PYTHONPATH=src $$made/bin/python -c \
			"from torch_npu._build.core import export; export('build/prebuilt')" || exit; \
	done
	NPU_EMULATOR_PREBUILT=build/prebuilt $(<D)/bin/pip wheel --no-deps --wheel-dir dist .

# It installs nothing, because a GPU machine is often offline: $(PYTHON) needs a CUDA build of torch
# and the package's other requirements. Whatever has run after nine minutes is in $(RESULTS).
RESULTS ?= build/test-cuda.txt
test-cuda: export NPU_EMULATOR_ENGINE = cuda
test-cuda: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
test-cuda:
	mkdir -p $(dir $(RESULTS))
	OMP_NUM_THREADS=1 timeout --signal INT --kill-after 30 540 sh -c '\
		$(PYTHON) -c "import torch, torch_npu; print(torch.__version__, torch.cuda.get_device_name())" && \
		exec $(PYTHON) -m pytest -q -rfE --tb short -n auto --maxprocesses 12 --dist loadfile' \
		> $(RESULTS) 2>&1; status=$$?; tail -n 20 $(RESULTS); exit $$status

$(VENV)-conda-forge-%/torch:
	micromamba create --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		python=3.11 pip "pytorch=$*=cpu*" $(if $(filter 2.7.%,$*),pybind11=3.0.1)
	touch $@

$(VENV)-pip-%/torch:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile "torch==$*" numpy
	touch $@

$(VENV)/minimal: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable .
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt \
		--editable ".[test,triton,libraries,lint]"
	$(BIN)/python -W ignore -m compileall -qq -j 0 src $(VENV)/lib || true  # some need another Python
	touch $@

include integrations/frameworks.mk
include integrations/vllm.mk
include integrations/sglang.mk
include integrations/fit.mk
