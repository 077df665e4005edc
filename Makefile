# Every target sets up what it needs under .tools/ and .venv/. Pick the interpreter with
# `make test PYTHON=python3.13`.
PYTHON ?= python3
UV := .tools/bin/uv
RUN := $(UV) run --locked --python $(PYTHON)

.PHONY: demo test lint check-wheel bench test-models test-ray clean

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

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet "uv>=0.8,<1"

clean:
	rm -rf .tools .venv dist
