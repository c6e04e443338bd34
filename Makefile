PYTHON ?= python3
# Where the test tools are. Set it to nothing to use those on the PATH.
TOOLS ?= .venv/bin/
# 0 uses the library as it is, on a machine without Rust.
BUILD ?= 1
MODEL ?= ibm-granite/granite-embedding-small-english-r2

LIBRARY_DIR := $(CURDIR)/target/release
DEMO_ENV := $(CURDIR)/build/demo-env
READY := $(if $(TOOLS),.venv/installed)
C_SOURCES := kernels/*/* examples_c/* tests/*.c
export INLAY_LIBRARY ?= $(LIBRARY_DIR)/libinlay.so

.PHONY: all header demo setup test test-full test-gpu test-rust lint format bench clean

all:
ifeq ($(BUILD),1)
	cargo build --release --locked
endif

header:
	INLAY_WRITE_HEADER=1 cargo test --release --locked --test header

build/%: examples_c/%.c $(wildcard examples_c/*.h) include/inlay.h | all
	mkdir -p build
	$(CC) -std=c99 -O2 -Iinclude $< -o $@ -L$(LIBRARY_DIR) -linlay -lm -ldl -Wl,-rpath,$(LIBRARY_DIR)

# Where there is a GPU, NVRTC 12 serves every supported driver.
$(DEMO_ENV)/installed:
	$(PYTHON) -m venv $(DEMO_ENV)
	$(DEMO_ENV)/bin/pip install --quiet huggingface_hub $$(command -v nvidia-smi >/dev/null && echo nvidia-cuda-nvrtc-cu12)
	touch $@

demo: build/rank $(DEMO_ENV)/installed
	folder=$$($(DEMO_ENV)/bin/python python/inlay/_hub.py "$(MODEL)") && VIRTUAL_ENV=$(DEMO_ENV) build/rank "$$folder"

.venv/installed: tests/requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile -r $<
	touch $@

# The download and the build overlap.
setup:
	$(MAKE) -j2 all $(READY)

# Two workers of one thread each get through the small shapes faster than one of two.
test: setup lint test-rust
	OMP_NUM_THREADS=1 $(TOOLS)pytest -n 2 $(PYTEST)

# Ray is large, and only one slow test needs it.
build/ray-env/installed: tests/requirements-ray.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $<
	touch $@

test-full: setup lint test-rust build/ray-env/installed
	OMP_NUM_THREADS=1 $(TOOLS)pytest -n 2 --full $(PYTEST)

test-gpu: all $(READY)
	$(TOOLS)pytest --full --require-gpu -m gpu $(PYTEST)

test-rust:
	cargo test --release --locked

lint: $(READY)
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	$(TOOLS)clang-format --dry-run -Werror $(C_SOURCES)
	$(TOOLS)ruff format --check
	$(TOOLS)ruff check
	$(TOOLS)mypy

format: $(READY)
	cargo fmt
	$(TOOLS)clang-format -i $(C_SOURCES)
	$(TOOLS)ruff check --fix-only --quiet
	$(TOOLS)ruff format

# Only their Triton kernels are used, so nothing of them is compiled or needs its dependencies.
build/peers: $(READY)
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE \
		$(TOOLS)pip install --quiet --no-compile --no-deps --no-build-isolation --target $@ -r bench/requirements.txt

bench: all $(if $(INLAY_PEERS),,build/peers)
	PYTHONPATH=python $(TOOLS)python bench/run.py $(SUITES)

clean:
	rm -rf build target .venv
