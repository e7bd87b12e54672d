# The interpreter that makes .venv, and that runs the GPU targets, which install nothing.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV := .venv/bin

.PHONY: check test test-slow test-install test-large test-protocols papers docs lint test-gpu test-multi-gpu test-sanitizer

check: .venv/installed
	$(VENV)/samesum check

# Reordered by their number of tests, the slowest files would come last and leave a worker idle.
# Dozens of processes import the source, so it is compiled once beforehand.
test: .venv/installed
	$(VENV)/python -m compileall -q core jax_reference torch_backend experiments samesum
	$(VENV)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

test-slow:
	$(MAKE) test PYTEST_FLAGS="-m 'slow and not gpu' $(PYTEST_FLAGS)"

# The wheel with no extras, so with the newest release of each dependency but torch, used from another folder.
test-install:
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/plain_install.sh

test-large: .venv/installed
	$(VENV)/python -m pytest -q -m large

test-protocols: .venv/installed
	$(VENV)/python -m pytest -q -n 2 -m protocols tests/protocols

# An experiment's record has a question. Those of `check` and `reveal` have none, and no tables beside them.
papers: .venv/installed
	$(VENV)/samesum tables $$(grep -l '^  "question":' papers/results/*.json) README.md $(wildcard docs/*.md papers/*.md)
	$(VENV)/python -m samesum.experiments.tools.plot_speed papers/results/jobs.json papers/results/jobs_speed.png
	cp papers/results/kernel_fit.json papers/results/published_link_fit.json core/cost

# The site, in build/site. A broken link or anchor fails it.
docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(VENV)/mkdocs build

lint: .venv/installed
	$(VENV)/ruff check .
	$(VENV)/ruff format --check .
	$(VENV)/mypy -p samesum
	$(VENV)/lint-imports --no-cache

GPU_PYTHON := $(if $(wildcard .venv/installed),$(VENV)/python,$(PYTHON))
RECORDS ?= papers/results

GPU_WORKERS ?= 6
GPU_PARTS := ops collectives models families engine training trainer node commands

test-gpu: $(addprefix test-gpu-,$(GPU_PARTS))

# Without the `=`, pytest would take an existing record for the place of the tests, and miss these options.
test-gpu-%:
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest -q -m gpu -n $(GPU_WORKERS) --dist worksteal --gpu-part=$* \
		--gpu-record=$(RECORDS)/gpu_tests_$*.json $(PYTEST_FLAGS)

test-multi-gpu:
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest -q -m multi_gpu --ignore tests/integrations/test_lm_eval.py --ignore tests/integrations/test_trl.py --ignore tests/core/text --gpu-record=$(RECORDS)/multi_gpu_tests.json $(PYTEST_FLAGS)

# With PyTorch's caching allocator the sanitizer would miss most overruns, but a CUDA graph needs it.
# Our ranks do not start under it, so the tests on two are left out: they launch the same kernels as the eager one.
SANITIZED := compute-sanitizer --error-exitcode 1 $(GPU_PYTHON) -m pytest -q -m gpu tests/torch_backend/ops/test_padding.py

test-sanitizer:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZED) -k 'not cuda_graph and not two_ranks' $(PYTEST_FLAGS)
	$(SANITIZED) -k cuda_graph $(PYTEST_FLAGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(VENV)/pip install -q '$(TORCH)'
	$(VENV)/pip install -q -e '.[test,docs]'
	touch $@
