# Every target sets up what it needs under .tools/ and .venv/. Pick the interpreter with
# `make test PYTHON=python3.13`.
PYTHON ?= python3
UV := .tools/bin/uv
RUN := $(UV) run --locked --python $(PYTHON)

.PHONY: demo test lint check-wheel bench test-models test-ray exports clean

demo: $(UV)
	$(RUN) --no-default-groups --group examples python examples/semantic_search.py

test: $(UV)
	$(RUN) pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

check-wheel: $(UV)
	UV=$(abspath $(UV)) PYTHON=$(PYTHON) bash .ci/check-wheel

bench: $(UV) exports
	$(RUN) --group bench python -m benchmarks.speed $(ARGS)

test-models: $(UV) exports
	TIMELANE_TEST_EXPORTS=build/models $(RUN) pytest -m models

# Without bytecode, a busy machine misses Ray's own limit on the time to start.
test-ray: $(UV)
	$(RUN) --extra ray --compile-bytecode \
		tests/integrations/on-loopback pytest -m ray --disable-warnings

# PyTorch only exports models, so it gets an environment of its own. timm would bring in
# torchvision, which the export does not need.
exports: build/exporter/ready
	build/exporter/bin/python tests/support/exports.py build/models

build/exporter/ready:
	$(PYTHON) -m venv build/exporter
	build/exporter/bin/pip install --quiet torch==2.13.0
	build/exporter/bin/pip install --quiet "transformers>=5.27,<6" onnx pillow
	build/exporter/bin/pip install --quiet --no-deps "timm>=1.0.32,<2"
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet "uv>=0.8,<1"

clean:
	rm -rf .tools .venv build
