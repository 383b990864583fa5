# `make frameworks` runs each training framework in an environment of its own, and
# `make frameworks ONLY=deepspeed` runs one. TESTS is passed on to pytest.
FRAMEWORKS := deepspeed trl
ONLY ?= $(FRAMEWORKS)

.PHONY: frameworks $(FRAMEWORKS:%=framework-%)

frameworks: $(ONLY:%=framework-%)

$(FRAMEWORKS:%=framework-%): framework-%: $(VENV)-%/installed
	$(<D)/bin/python -c "import torch_npu"
	$(<D)/bin/python -m pytest -q -rP integrations/test_$*.py $(TESTS)

$(FRAMEWORKS:%=$(VENV)-%/installed): $(VENV)-%/installed: \
		$(VENV)-%/pins.txt integrations/requirements/%.txt
	$(<D)/bin/python -m pip install --quiet --no-compile --constraint $< \
		--requirement integrations/requirements/$*.txt pytest
	$(<D)/bin/python -m pip install --quiet --no-compile --constraint $< --editable .
	touch $@

# The environment and its torch, which is pinned so that no requirement can replace it.
$(FRAMEWORKS:%=$(VENV)-%/pins.txt): $(VENV)-%/pins.txt:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --constraint constraints.txt torch llvmlite
	$(@D)/bin/python -m pip list --format freeze | grep -E '^torch(vision|audio)?==' > $@
