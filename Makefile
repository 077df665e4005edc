# Every target sets up what it needs under .tools/ and .venv/. Pick the interpreter with
# `make test PYTHON=python3.13`.
PYTHON ?= python3
UV := .tools/bin/uv
RUN := $(UV) run --locked --python $(PYTHON)
# onnxruntime is the peer of tests and benchmarks, and would report each session to its makers.
export ORT_DISABLE_TELEMETRY := 1
# Without bytecode, each of the many processes that tests start would compile NumPy again.
unexport PYTHONDONTWRITEBYTECODE
TORCH := torch==2.13.0
# These compare with PyTorch, transformers and sentence-transformers, and skip without them.
TORCH_TESTS := $(addprefix tests/, \
	frontends/test_torch.py frontends/test_torch_files.py frontends/test_torch_operators.py \
	models/test_like_transformers.py \
	text/test_like_sentence_transformers.py text/test_like_transformers.py)
TORCH_MODEL_TESTS := $(TORCH_TESTS) tests/frontends/test_torch_models.py \
	tests/models/test_published.py
# These run other projects' libraries under `timelane.onnxruntime.install`.
LIBRARY_TESTS := tests/onnxruntime_api/test_libraries.py
# Queues, calls, kernels at every level, saving, caches, the command line and MiniLM.
EMULATED_TESTS := $(addprefix tests/, \
	platforms/test_smoke.py platforms/test_levels.py support/test_platform.py \
	platforms/test_stored_answers.py queues/test_timelines.py queues/test_ordering.py \
	runtime/calls/test_state.py kernels/test_bounds.py runtime/format/test_saving.py \
	support/test_disk_cache.py cli/test_command_line.py)
# Wine is some ten times as fast as qemu.
WINE_TESTS := $(addprefix tests/, \
	queues/test_cancellation.py queues/test_memory.py runtime/calls/test_calls.py \
	runtime/calls/test_process.py profiling/test_trace.py runtime/test_loading.py \
	pipelines/test_processes.py pipelines/test_checkpoints.py \
	pipelines/test_commits.py serving/test_kserve.py)

.PHONY: demo test test-arm test-windows smoke lint check-wheel check-fresh check-protocol
.PHONY: test-gpu test-gpu-short test-models test-ray exports clean
.PHONY: bench bench-pipelines bench-published bench-streams bench-decoding bench-threads
.PHONY: bench-text-models bench-libraries bench-chat bench-conversations soak-chat bench-gpu
.PHONY: bench-server bench-stalls soak-server bench-checkpoints bench-state bench-calls bench-scaling

demo: $(UV)
	$(RUN) --no-default-groups --group examples python examples/semantic_search.py

# On free-threaded Python, libraries that only the tests import would turn the GIL back on.
test: export PYTHON_GIL = $(shell $(PYTHON) -VV | grep -q free-threading && echo 0)
test: $(UV)
	$(RUN) pytest -n auto --maxprocesses 4 --dist worksteal -k "not gpu"

# These run on the software driver, unless TIMELANE_TEST_ADAPTER names a card. ARGS goes to pytest.
test-gpu-short: $(UV)
	CI=true $(RUN) pytest -n auto --maxprocesses 4 -k gpu $(ARGS)

test-gpu: $(UV) build/exporter/ready
	build/exporter/bin/python tests/helpers/exports.py build/models
	CI=true TIMELANE_TEST_EXPORTS=build/models $(RUN) pytest -m "not models and not ray" -k gpu $(ARGS)

# Each of these sets up its own emulator. ARGS goes to pytest.
test-arm: $(UV)
	.ci/emulate arm $(EMULATED_TESTS) -k "not mutated and not long_chain" $(ARGS)

test-windows: $(UV)
	.ci/emulate windows $(EMULATED_TESTS) $(WINE_TESTS) $(ARGS)

smoke: $(UV)
	.ci/emulate arm tests/platforms/test_smoke.py
	.ci/emulate windows tests/platforms/test_smoke.py

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

check-wheel: $(UV)
	UV=$(abspath $(UV)) PYTHON=$(PYTHON) bash .ci/check-wheel

check-fresh: $(UV)
	UV=$(abspath $(UV)) PYTHON=$(PYTHON) TORCH=$(TORCH) TORCH_TESTS="$(TORCH_TESTS)" bash .ci/check-fresh

check-protocol:
	.ci/check-protocol

bench: $(UV) exports
	build/exporter/bin/python benchmarks/speed/exports.py build/models
	$(UV) pip install --no-deps --target build/wheels rapidocr-onnxruntime==1.4.4 silero-vad==6.3
	$(RUN) --group bench python -m benchmarks.speed $(ARGS)

test-models: $(UV) exports build/libraries/ready
	TIMELANE_TEST_EXPORTS=build/models $(RUN) pytest -m models \
		$(addprefix --ignore ,$(TORCH_MODEL_TESTS) $(LIBRARY_TESTS))
	build/libraries/bin/pytest -m models $(LIBRARY_TESTS)
	build/exporter/bin/pytest -m "models or not models" $(TORCH_MODEL_TESTS)

bench-published: $(UV) exports
	$(RUN) python benchmarks/published.py $(ARGS)

bench-streams: $(UV)
	$(UV) pip install --no-deps --target build/wheels silero-vad==6.3
	$(RUN) --group bench python -m benchmarks.streams $(ARGS)

bench-decoding: $(UV) exports
	$(RUN) --group bench python -m benchmarks.decoding $(ARGS)

bench-chat: $(UV)
	$(RUN) python -m benchmarks.chat $(ARGS)

bench-conversations: $(UV)
	$(RUN) --group bench python -m benchmarks.servers.conversations $(ARGS)

soak-chat: $(UV)
	$(RUN) --group bench python -m benchmarks.servers.crowded_chats $(ARGS)

bench-text-models: $(UV) exports
	$(RUN) --group bench python -m benchmarks.text_models $(ARGS)

bench-libraries: exports build/libraries/ready
	build/libraries/bin/python benchmarks/libraries.py $(ARGS)

bench-server: $(UV) build/servers/ready
	$(RUN) --group bench python -m benchmarks.servers.throughput --peers build/servers $(ARGS)

bench-stalls: $(UV)
	$(RUN) --group bench python -m benchmarks.servers.stalls $(ARGS)

soak-server: $(UV)
	$(RUN) --group bench python -m benchmarks.servers.overload $(ARGS)

bench-scaling: $(UV) exports
	build/exporter/bin/python benchmarks/speed/exports.py build/models
	$(RUN) --group bench python -m benchmarks.scaling $(ARGS)
	$(RUN) --group bench python -m benchmarks.replay

bench-state: $(UV) exports
	$(RUN) --group bench python -m benchmarks.state $(ARGS)

bench-calls: $(UV)
	$(RUN) --group bench python -m benchmarks.calls $(ARGS)

bench-checkpoints: $(UV)
	$(RUN) python benchmarks/checkpoints.py $(ARGS)

bench-gpu: build/gpu/ready
	build/gpu/bin/python benchmarks/gpu.py $(ARGS)

bench-threads: $(UV)
	$(RUN) python benchmarks/threads.py $(ARGS)

bench-pipelines: build/exporter/loaders
	build/exporter/bin/python tests/helpers/exports.py build/models
	build/exporter/bin/python benchmarks/pipelines.py $(ARGS)

# Without bytecode, a busy machine misses Ray's own limit on the time to start.
test-ray: $(UV)
	$(RUN) --extra ray --compile-bytecode \
		tests/ray_cluster/on-loopback pytest -m ray --disable-warnings

# PyTorch only exports models, so it gets an environment of its own. timm would bring in
# torchvision, which the export does not need.
exports: build/exporter/tools build/optimum/ready
	build/exporter/bin/python tests/helpers/exports.py build/models
	build/exporter/bin/python tests/helpers/published.py build/models

build/exporter/ready:
	$(PYTHON) -m venv build/exporter
	build/exporter/bin/pip install --quiet $(TORCH)
	build/exporter/bin/pip install --quiet "transformers>=5.27,<6" onnx pillow
	build/exporter/bin/pip install --quiet --no-deps "timm>=1.0.32,<2"
	touch $@

# The quantisers and converters, and Timelane itself for the tests that hand it PyTorch models.
build/exporter/tools: build/exporter/ready
	build/exporter/bin/pip install --quiet onnxruntime onnxruntime-genai onnxscript \
		skl2onnx onnxmltools lightgbm xgboost-cpu pytest pytest-asyncio pytest-timeout uvloop trio \
		sentence-transformers -e ".[text]"
	touch $@

# PyPI's own build of PyTorch has CUDA on Linux, and Metal on macOS.
build/gpu/ready: $(UV)
	$(UV) venv --python $(PYTHON) build/gpu
	$(UV) pip install --python build/gpu onnxruntime psutil transformers -e ".[gpu,text,torch]"
	touch $@

# What a pipeline is timed against, beside PyTorch's DataLoader.
build/exporter/loaders: build/exporter/ready
	build/exporter/bin/pip install --quiet spdl onnxruntime -e .
	touch $@

# Optimum needs an older transformers than onnxruntime-genai does.
build/optimum/ready:
	$(PYTHON) -m venv build/optimum
	build/optimum/bin/pip install --quiet $(TORCH)
	build/optimum/bin/pip install --quiet "optimum-onnx[onnxruntime]" onnxscript
	touch $@

# Libraries that are built on onnxruntime. silero-vad needs torchaudio only to read files.
build/libraries/ready:
	$(PYTHON) -m venv build/libraries
	build/libraries/bin/pip install --quiet $(TORCH)
	build/libraries/bin/pip install --quiet rapidocr fastembed magika piper-tts \
		"optimum-onnx[onnxruntime]" pytest pytest-asyncio pytest-timeout uvloop -e .
	build/libraries/bin/pip install --quiet --no-deps silero-vad
	touch $@

# What the server is timed against. Infinity needs older releases of NumPy and uvicorn.
build/servers/ready:
	$(PYTHON) -m venv build/servers
	build/servers/bin/pip install --quiet $(TORCH)
	build/servers/bin/pip install --quiet "infinity-emb[server,optimum]" litserve uvloop httptools
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet "uv>=0.8,<1"

clean:
	rm -rf .tools .venv build
