# `make vllm` serves models with vLLM and vllm-ascend, and `make vllm VLLM=0.23.0` with their older
# release. TESTS is passed on to pytest. It needs micromamba, since PyPI's torchvision does not load
# beside a torch without CUDA.
VLLM ?= 0.35.0
SMOL := HuggingFaceTB/SmolLM2-135M-Instruct

# The vllm-ascend that goes with each vLLM, and the torch that it asks for.
ifeq ($(VLLM),0.35.0)
SERVING := $(VENV)-vllm
VLLM_ASCEND := 0.35.0rc1
SERVING_TORCH := "pytorch=2.13.0=cpu*" "torchvision=0.28.0=cpu*"
else ifeq ($(VLLM),0.23.0)
SERVING := $(VENV)-vllm-$(VLLM)
VLLM_ASCEND := 0.23.0
SERVING_TORCH := "pytorch=2.10.0=cpu*" "torchvision=0.25.0=cpu*"
else
$(error VLLM takes 0.35.0 or 0.23.0)
endif

.PHONY: vllm bench-vllm

vllm bench-vllm: export CONDA_PREFIX = $(abspath $(SERVING))
vllm bench-vllm: export VLLM_CACHE_ROOT = $(abspath $(SERVING))/vllm-cache
vllm: $(SERVING)/models/made
	rm -rf "$$VLLM_CACHE_ROOT"
	$(SERVING)/bin/python -c "import torch_npu"
	$(SERVING)/bin/python -m pytest -q -rP integrations/test_vllm.py $(TESTS)

bench-vllm: $(SERVING)/models/made
	cd $(SERVING) && bin/python $(CURDIR)/benchmarks/serving.py models/$(SMOL)

# An environment's models, and transformers' tokens for them, from a process that has no emulator.
%/models/made: %/installed integrations/programs/serving_references.py
	HF_HOME=$*/hub HF_HUB_DISABLE_TELEMETRY=1 $*/bin/hf download --quiet $(SMOL) \
		config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json
	mkdir -p $(@D)
	cd $(@D) && HF_HOME=../hub HF_HUB_OFFLINE=1 JOB_DEVICE=cpu \
		PYTHONPATH=$(CURDIR)/integrations/startup \
		../bin/python $(abspath $(lastword $^)) qwen3 qwen3-moe deepseek w8a8 $(SMOL)
	touch $@

# The two packages require CUDA's libraries, the vendor's packages, and different versions of torch.
# vLLM is built for no device, as vllm-ascend's instructions say. CARGO skips its optional Rust parts.
$(SERVING)/installed: integrations/requirements/vllm-$(VLLM).txt integrations/requirements/vllm.txt
	test -d $(@D)/conda-meta || micromamba create --yes --quiet --prefix $(abspath $(@D)) \
		--override-channels --channel conda-forge python=3.11 pip $(SERVING_TORCH)
	$(@D)/bin/python -m pip list --format freeze | grep -E '^torch(vision)?==' > $(@D)/pins.txt
	grep -E '^(llvmlite|triton)==' constraints.txt >> $(@D)/pins.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/pins.txt --requirement $< \
		--editable ".[triton]"
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$(VLLM) CARGO=false $(@D)/bin/python -m pip install \
		--quiet --no-deps --no-build-isolation --no-binary vllm vllm==$(VLLM) vllm-ascend==$(VLLM_ASCEND)
	touch $@
