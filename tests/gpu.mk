# The tests of the kernels: on a GPU, packed for another machine's, and simulated. See docs/development.md.
.PHONY: test-gpu launches pack test-simulated
include tests/cuda/simulator/simulator.mk

GPU_WORKERS ?= $(shell nproc)
OF_FAMILY := $(if $(FAMILY),--family $(FAMILY))

ifneq ($(PACKED),)
export INLAY_TEST_MODELS ?= $(PACKED)/models
export INLAY_CACHE_DIR ?= $(CURDIR)/build/kernel-cache
export PYTHONPATH := $(PACKED)/site:$(PYTHONPATH)
endif

test-gpu: all $(READY)
	OMP_NUM_THREADS=1 $(TOOLS)pytest -n $(GPU_WORKERS) --full --require-gpu -m gpu $(OF_FAMILY) $(PYTEST)

CAPABILITY ?= 90
NVRTC = $(wildcard $(CURDIR)/.venv/lib/python3*/site-packages/nvidia/cu13/lib)
STAND_IN = INLAY_TEST_SIMULATED=1 OMP_NUM_THREADS=1 FAKE_CUDA_GPUS=$(CAPABILITY) FAKE_CUDA_VERSION=13000 \
	LD_LIBRARY_PATH=$(CURDIR)/$(SIMULATOR):$(NVRTC)

# Runs GPU tests while no kernel runs and no assertion stops them. Some still fail.
REHEARSE = $(STAND_IN) INLAY_LIBRARY_PATH=$(CURDIR)/$(SIMULATOR):$(NVRTC) INLAY_CACHE_DIR=$(CURDIR)/build/packed-kernels \
	FAKE_CUDA_LAUNCHES=$(CURDIR)/build/launches.txt PYTHONOPTIMIZE=1 $(TOOLS)pytest --assert=plain --tb=line -n auto \
	$(OF_FAMILY) $(PYTEST)

# ModernBERT's slow cases are among them, since each width and precision has kernels of its own.
launches: setup simulator
	rm -f build/launches.txt
	-$(REHEARSE) -m gpu --ignore tests/host --ignore tests/abi/test_sweep.py > build/rehearsal.log
	-$(REHEARSE) -m "gpu and full" --full tests/mbert/test_accuracy.py >> build/rehearsal.log
	sort --stable --field-separator="$$(printf '\t')" --key=1,1 --output=build/launches.txt build/launches.txt

# The kernels are those that the rehearsal has compiled.
pack: launches build/vulkan
	PYTHONPATH=python $(TOOLS)python -m tests.pack $(LIBRARY) build/packed-kernels build/inlay-tests.tar \
		$(if $(filter-out mbert,$(FAMILY)),--no-checkpoints)

# Few multiprocessors make small shapes take the plans of large ones.
SIMULATED ?= tests/ops/test_write_interval.py tests/gdn/test_gdn_pending.py tests/cuda/test_other_cards.py \
	tests/cuda/test_shipped_kernels.py -k "not (m3 or a100)"
test-simulated: setup simulator
	$(STAND_IN) FAKE_CUDA_MULTIPROCESSORS=6 SIMULATED_NVRTC=$(NVRTC)/libnvrtc.so.13 \
		INLAY_LIBRARY_PATH=$(CURDIR)/$(SIMULATOR)/nvrtc INLAY_CACHE_DIR=$(CURDIR)/build/ptx-cache \
		$(TOOLS)pytest -n 2 -m gpu $(OF_FAMILY) $(SIMULATED)
