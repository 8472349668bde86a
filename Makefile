# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
BENCHMARK ?= accelerators

# Installs leave bytecode to the first import, which then has to be free to keep it.
unexport PYTHONDONTWRITEBYTECODE

KERNEL := setup.py $(wildcard fnopt/optim/kernel/*)
PYTEST := -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -q

.PHONY: demo test lint test-slow test-parity test-newest test-minio test-packaging test-sanitizers accelerators benchmark

demo: .venv/base
	.venv/bin/fnopt demo

test: lint
	.venv/bin/python $(PYTEST) -m "not slow"

lint: .venv/dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

test-slow: .venv/dev
	.venv/bin/python $(PYTEST) -m slow -o "python_files=test_*.py notebooks.py frameworks.py"

test-parity: .venv/dev
	.venv/bin/python $(PYTEST) tests/optim/parity_sweep.py

# The tests that need no PyTorch, with the newest of every dependency.
test-newest: .venv-newest/test
	.venv-newest/bin/python $(PYTEST) -m "not slow"

# The server and its clients get a network of their own, with only loopback.
test-minio: .venv/dev .venv-minio/bin/minio
	FNOPT_TEST_MINIO=$(CURDIR)/.venv-minio/bin/minio unshare -n \
		sh -c 'ip link set lo up && \
		.venv/bin/python $(PYTEST) tests/storage -k "s3 or ignores or several"'

test-packaging: .venv/dev
	.venv/bin/python $(PYTEST) tests/installs.py

test-sanitizers:
	mkdir -p build
	$(CXX) -std=c++17 -O3 -g1 -fno-math-errno -fno-trapping-math -fsanitize=address,undefined \
		-fno-sanitize-recover=all -Ifnopt/optim/kernel tests/optim/sanitizers/loops.cc -o build/loops
	build/loops

# Left to itself, libtpu asks a cloud's metadata server which TPU it has. So it gets no network.
# Where it could not be installed, only the H100 is checked, and the output says why.
accelerators: .venv-accelerators/compilers
	PATH="$$(echo $(CURDIR)/.venv-accelerators/lib/*/site-packages/nvidia/cu13/bin):$$PATH" \
		JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
		TPU_WORKER_HOSTNAMES=localhost \
		unshare -n .venv-accelerators/bin/python -m benchmarks.$(BENCHMARK) $(ARGS)

benchmark: .venv/dev
	.venv/bin/python -m benchmarks.step $(ARGS)

.venv/base: pyproject.toml $(KERNEL)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile --editable .
	touch $@

# Development runs on the lowest versions that pyproject.toml declares, so they stay true.
.venv/dev: pyproject.toml $(KERNEL)
	$(PYTHON) -m venv .venv
	sed -nE '/^dependencies/,/^]/s/^ *"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' $< > .venv/lowest.txt
	.venv/bin/pip install --quiet --no-compile --constraint .venv/lowest.txt --editable '.[dev]'
	touch $@ .venv/base

.venv-newest/test: pyproject.toml $(KERNEL)
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --no-compile --upgrade --editable '.[test]'
	touch $@

.venv-minio/bin/minio:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-minio --channel conda-forge minio-server

.venv-accelerators/compilers:
	$(NEWEST_PYTHON) -m venv .venv-accelerators
	.venv-accelerators/bin/pip install --quiet --no-compile jax==0.12.1 jaxlib==0.12.1 jax-cuda13-plugin==0.12.1 \
		jax-cuda13-pjrt==0.12.1 nvidia-cuda-nvcc optax rich
	.venv-accelerators/bin/pip install --quiet --no-compile libtpu 2> .venv-accelerators/libtpu.log || true
	touch $@
