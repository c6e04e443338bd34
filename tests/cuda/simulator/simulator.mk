# The stand-ins for the driver and NVRTC that run kernels on the CPU.
SIMULATOR := build/simulator
SIMULATOR_FLAGS := -std=c++17 -O3 -march=native -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fPIC -Wall -Wextra -Werror
SIMULATOR_PARTS := arithmetic bulk_copy launch matrix memory parse synchronisation

.PHONY: simulator
simulator: $(SIMULATOR)/libcuda.so $(SIMULATOR)/nvrtc/libnvrtc.so.13

$(SIMULATOR)/%.o: tests/cuda/simulator/%.cpp $(wildcard tests/cuda/simulator/*.hpp)
	mkdir -p $(@D)
	$(CXX) $(SIMULATOR_FLAGS) -c $< -o $@

$(SIMULATOR)/libcuda.so: tests/cuda/fake_cuda.cpp $(SIMULATOR_PARTS:%=$(SIMULATOR)/%.o)
	$(CXX) $(SIMULATOR_FLAGS) -O1 -DSIMULATOR=true -shared -Wl,-z,nodelete $^ -o $@
	ln -sf libcuda.so $@.1
	ln -sf libcuda.so $(@D)/libcublasLt.so.13

$(SIMULATOR)/nvrtc/libnvrtc.so.13: $(SIMULATOR)/nvrtc.o
	mkdir -p $(@D)
	$(CXX) -shared $< -o $@ -ldl
