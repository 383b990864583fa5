# `make sglang` serves dense models with SGLang. TESTS is passed on to pytest. vllm.mk has the rule
# for the models, and the reason for micromamba.
SGLANG := $(VENV)-sglang

.PHONY: sglang

sglang: export CONDA_PREFIX = $(abspath $(SGLANG))
sglang: $(SGLANG)/models/made
	$(SGLANG)/bin/python -c "import torch_npu"
	$(SGLANG)/bin/python -m pytest -q -rP integrations/test_sglang.py $(TESTS)

# SGLang's wheel requires CUDA's libraries, so it is installed without its requirements.
$(SGLANG)/installed: integrations/requirements/sglang.txt
	test -d $(@D)/conda-meta || micromamba create --yes --quiet --prefix $(abspath $(@D)) \
		--override-channels --channel conda-forge \
		python=3.11 pip "pytorch=2.13.0=cpu*" "torchvision=0.28.0=cpu*"
	grep -E '^(torch|llvmlite|triton)==' constraints.txt > $(@D)/pins.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/pins.txt --requirement $< \
		--editable ".[triton]"
	$(@D)/bin/python -m pip install --quiet --no-deps sglang==1.0.1
	touch $@
