# The front door. Each target installs what it is missing.
PYTHON ?= python3
JOBS ?= $(shell nproc)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
CMAKE_FLAGS ?=
DEVICE ?= cuda:0

BIN := .venv/bin
BUILD := cmake --build build --parallel $(JOBS)
PYTEST := $(BIN)/pytest -q --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal
FILES = git ls-files --cached --others --exclude-standard

.PHONY: all product configure demo wheel test test-programs test-engines test-frameworks test-cuda \
  test-packages test-deploy soak sanitize fuzz bench study gpu-bundle gpu-check lint format clean
# The targets share one build folder, so only TOGETHER runs two at once.
ifndef IN_PARALLEL
.NOTPARALLEL:
endif
TOGETHER = $(MAKE) --no-print-directory --jobs 2 --assume-old configure IN_PARALLEL=1

all: configure
	@$(TOGETHER) product .venv/.dev

product: configure
	@test -e build/bin/unstick || echo "Compiling Unstick: about 6 minutes on two cores."
	$(BUILD) --target unstick unstick_python
	mkdir -p clients/python/unstick/bin
	ln -sf ../../../../build/bin/unstick clients/python/unstick/bin

configure:
	@tools/install-packages build
	cmake -S . -B build -G Ninja --log-level WARNING $(CMAKE_FLAGS)

# One stamp for each of pyproject.toml's extras.
.venv/.%: pyproject.toml | configure
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing Python packages for $*. The first time, PyTorch takes about 3 minutes and 6 GB."
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

demo: configure
	@$(TOGETHER) product .venv/.demo
	@echo "Running the demo: about 2 minutes on two cores."
	@$(BIN)/python examples/demo/demo.py --model "$$MODEL"
export MODEL

wheel:
	CMAKE_FLAGS='$(CMAKE_FLAGS)' tools/make-wheel

# Apart, since transformers imports it wherever it finds it, slowly and with warnings.
build/torchao: | .venv/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ torchao

test: all build/torchao
	@tools/install-packages test
	@echo "Compiling the tests takes about 3 minutes on two cores, and running them about 13."
	$(BUILD)
	ctest --test-dir build --output-on-failure --parallel $(JOBS)
	$(PYTEST) --ignore tests/programs

test-programs: all build/torchao
	@tools/install-packages test
	$(BUILD)
	$(PYTEST) tests/programs

test-engines: all
	$(BUILD)
	tools/test-engines

test-frameworks: all
	tools/test-frameworks

soak: all
	@tools/install-packages test
	$(BUILD) --target tests/faults/all tests/gpu_double/all
	PYTHONPATH=tests $(BIN)/python -m faults build/soak

test-cuda:
	@for release in 12.8 13.0; do \
	  echo "CUDA $$release"; bin=$$(tools/install-cuda $$release)/bin || exit; \
	  tools/count-instructions $$bin/nvcc $$bin/nvdisasm || exit; \
	done

test-packages: all
	CMAKE_FLAGS='$(CMAKE_FLAGS)' tools/test-packages

test-deploy: all
	$(BUILD)
	tools/test-deploy

sanitize: all
	tools/sanitize

fuzz: configure
	@tools/install-packages fuzz
	tools/fuzz

bench: all
	@tools/install-packages test
	$(BUILD) --target commit_scale delta_speed plan_table
	@status=0; run() { "$$@" || status=1; echo; }; \
	run $(BIN)/python -m bench.sync --json build/sync.json; \
	run $(BIN)/python -m bench.broadcast; \
	for name in async_engines vllm_pause many_tensors slow_link fp8_link kernel_speed \
	    sidecar_memory statistics_cost trainer_overhead many_runs; \
	  do run $(BIN)/python bench/$$name.py; done; \
	if [ -x build/vllm-venv/bin/python ]; then run build/vllm-venv/bin/python bench/expert_load.py; \
	  else echo "bench/expert_load.py is skipped until tools/test-engines vllm has installed vLLM."; fi; \
	for name in delta_speed commit_scale plan_table; do run build/bench/$$name; done; \
	exit $$status

study: all .venv/.study
	@$(BIN)/python -m bench.study run build/study
	@$(BIN)/python -m bench.study report build/study --plot build/study/study.png --effect build/study/effect.png

gpu-bundle: all
	@tools/install-packages test
	@tools/make-gpu-bundle build/gpu-bundle

gpu-check: gpu-bundle
	@PYTHON=$(abspath $(BIN))/python build/gpu-bundle/run.sh --device $(DEVICE) --logs build/gpu-check

lint: all .venv/.lint
	@tools/install-packages lint
	$(FILES) '*.cc' '*.h' '*.cu' '*.proto' | xargs clang-format-16 --dry-run --Werror
	tools/check-layers
	@# clang checks only the locks of base/mutex.h.
	! git grep -nE 'std::\w*mutex' -- '*.cc' '*.h' ':!tests' ':!common/base/mutex.h'
	$(BIN)/buf lint proto
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	protoc -I proto --plugin=$(BIN)/protoc-gen-mypy --mypy_out=quiet:clients/python \
	  $(patsubst %,proto/unstick/v1/%.proto,model engines weights control stats)
	$(BIN)/mypy
	$(FILES) '*.cc' | xargs tools/tidy

format: .venv/.lint
	@tools/install-packages lint
	$(FILES) '*.cc' '*.h' '*.cu' '*.proto' | xargs clang-format-16 -i
	$(BIN)/ruff check --select I --fix --quiet
	$(BIN)/ruff format

clean:
	rm -rf build build-wheel dist $(addprefix clients/python/unstick/,bin *.so v1/*_pb2.py*)
