PYTHON ?= python3
# What `make pack` added, if this tree came from there.
PACKED := $(wildcard $(CURDIR)/packed)
# Where the test tools are. Set it to nothing to use those on the PATH.
TOOLS ?= $(if $(PACKED),,.venv/bin/)
# 0 uses the library as it is, on a machine without Rust.
BUILD ?= $(if $(PACKED),0,1)
MODEL ?= ibm-granite/granite-embedding-small-english-r2
CHAT_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
MAJOR := $(firstword $(subst ., ,$(VERSION)))
SONAME := libinlay.so.$(MAJOR)
BUILT := $(CURDIR)/target/release/libinlay.so
export INLAY_LIBRARY ?= $(if $(PACKED),$(PACKED)/libinlay.so,$(BUILT))
LIBRARY := $(if $(filter 1,$(BUILD)),$(BUILT),$(INLAY_LIBRARY))
LINK := build/$(SONAME) -ldl -Wl,-rpath,'$$ORIGIN'
DEMO_ENV := $(CURDIR)/build/demo-env
READY := $(if $(TOOLS),.venv/installed)
C_SOURCES = $(shell find kernels examples_c include packaging tests bench -regextype egrep -regex '.*\.(c|h|cpp|hpp|cu|cuh)' \
	! -path include/inlay.h)

.PHONY: all header abi demo chat plugin vulkan blender comfyui setup test test-full test-rust soak lint format bench bench-cpu clean

# A program that links the library asks for it by its soname.
all:
ifeq ($(BUILD),1)
	cargo build --release --locked
	ln -sf libinlay.so target/release/$(SONAME)
endif

include packaging/install.mk packaging/csharp.mk packaging/flux_dll/flux_dll.mk

header:
	INLAY_WRITE_HEADER=1 cargo test --release --locked --test header
	$(PYTHON) packaging/python_header.py include/inlay.h > python/inlay/_header.py
	$(PYTHON) packaging/csharp_header.py include/inlay.h > csharp/Native.g.cs

# Records what the header has gained as released.
abi:
	$(PYTHON) packaging/abi.py include/inlay.h packaging/abi.txt --record

.PHONY: link
link: all
	mkdir -p build
	ln -sfr "$(LIBRARY)" build/$(SONAME)

build/%: examples_c/%.c $(wildcard examples_c/*.h) include/inlay.h | link
	$(CC) -std=c99 -O2 -Iinclude $< -o $@ $(LINK) -lm

plugin: link
	$(CXX) -std=c++17 -O2 examples_c/plugin/game.cpp -o build/game -ldl
	$(CXX) -std=c++17 -O2 -Iinclude examples_c/plugin/plugin.cpp -o build/plugin.so -shared -fPIC -pthread $(LINK) \
		-Wl,--version-script=examples_c/plugin/exports.map

# Debian 12's headers are too old for CUDA-in-graphics. Without micromamba, the tests that need these are skipped by name.
build/vulkan:
	$(if $(shell command -v micromamba),micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge "libvulkan-headers=1.4.341")

CUDA_HOME ?= /usr/local/cuda
vulkan: link $(if $(VULKAN_SDK),,build/vulkan)
	$(CXX) -std=c++20 -O2 -Iinclude -I"$(or $(VULKAN_SDK),build/vulkan)/include" -I"$(CUDA_HOME)/include" \
		examples_c/vulkan/agents.cpp -o build/vulkan_agents $(LINK) -l:libvulkan.so.1 -L"$(CUDA_HOME)/lib64/stubs" -lcuda

# Where there is a GPU, NVRTC 12 serves every supported driver.
$(DEMO_ENV)/installed:
	$(PYTHON) -m venv $(DEMO_ENV)
	$(DEMO_ENV)/bin/pip install --quiet huggingface_hub $$(command -v nvidia-smi >/dev/null && echo nvidia-cuda-nvrtc-cu12)
	touch $@

demo: build/rank $(DEMO_ENV)/installed
	folder=$$($(DEMO_ENV)/bin/python python/inlay/_hub.py "$(MODEL)") && VIRTUAL_ENV=$(DEMO_ENV) build/rank "$$folder"

chat: build/chat $(DEMO_ENV)/installed
	folder=$$($(DEMO_ENV)/bin/python python/inlay/_hub.py "$(CHAT_MODEL)") && VIRTUAL_ENV=$(DEMO_ENV) build/chat "$$folder"

blender: all $(READY)
	PYTHONPATH=python $(TOOLS)python integrations/blender/package.py build/inlay_search.zip --model "$(MODEL)"

comfyui: all $(READY)
	rm -rf build/inlay_flux
	PYTHONPATH=python $(TOOLS)python integrations/comfyui/make_folder.py build/inlay_flux

.venv/installed: tests/requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile -r $<
	touch $@

# The downloads and the build overlap.
setup:
	$(MAKE) -j2 all $(READY) $(DOTNET_READY)

# Two workers of one thread each get through the small shapes faster than one of two.
test: setup lint test-rust
	OMP_NUM_THREADS=1 $(TOOLS)pytest -n 2 $(PYTEST)

# Ray is large, and only one slow test needs it.
build/ray-env/installed: tests/requirements-ray.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $<
	touch $@

# LangChain and LlamaIndex. They take PyTorch and all else that the list leaves out from the test tools.
build/frameworks/installed: tests/requirements-frameworks.txt | $(READY)
	rm -rf $(@D)
	$(TOOLS)pip install --quiet --no-compile --no-deps --target $(@D) -r $<
	touch $@

# It quantises the tests' GGUF files, and is an oracle for them. Without micromamba, its tests are skipped by name.
build/llama.cpp:
	$(if $(shell command -v micromamba),micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge "llama.cpp=9222=cpu*")

test-full: setup lint test-rust build/ray-env/installed build/frameworks/installed build/llama.cpp build/vulkan \
		test-simulated
	OMP_NUM_THREADS=1 $(TOOLS)pytest -n 2 --full $(PYTEST)

include tests/gpu.mk

soak: all $(READY)
	$(TOOLS)pytest --full --soak -m soak -s $(PYTEST)

test-rust:
	cargo test --release --locked

lint: $(READY) lint-csharp
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	$(TOOLS)clang-format --dry-run -Werror $(C_SOURCES)
	$(TOOLS)ruff format --check
	$(TOOLS)ruff check
	$(TOOLS)mypy

format: $(READY) format-csharp
	cargo fmt
	$(TOOLS)clang-format -i $(C_SOURCES)
	$(TOOLS)ruff check --fix-only --quiet
	$(TOOLS)ruff format

# Only their kernels are used, so nothing of them is compiled or needs its dependencies.
build/peers: $(READY)
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE \
		$(TOOLS)pip install --quiet --no-compile --no-deps --no-build-isolation --target $@ -r bench/requirements.txt

bench: all $(if $(INLAY_PEERS),,build/peers)
	PYTHONPATH=.:python:$$PYTHONPATH $(TOOLS)python bench/run.py $(SUITES)

# Without its dependencies, it has no telemetry.
build/openvino: | $(READY)
	$(TOOLS)pip install --quiet --no-compile --no-deps --target $@ openvino==2026.5.1

bench-cpu: all build/openvino build/llama.cpp
	PYTHONPATH=.:python:$$PYTHONPATH $(TOOLS)python bench/run.py $(or $(SUITES),cpu)

clean:
	rm -rf build target .venv
