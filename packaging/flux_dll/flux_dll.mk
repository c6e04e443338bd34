# The Flux DLL's seven exports, with their kernels inside. docs/flux.md describes them.
.PHONY: flux-dll flux-dll-linux flux-dll-windows

STATIC_LIBRARY := target/release/libinlay.a
FLUX_DLL := build/flux-dll
# Between them, these serve every card.
FLUX_DLL_FOR ?= 80,89,90,120
FLUX_DLL_KERNELS := $(FLUX_DLL)/for-$(FLUX_DLL_FOR)/kernels.tar
FLUX_DLL_EXPORTS := $(addprefix ssb_,workspace_size create destroy prepare finish forward last_error)
# Of the two ssb_create, the linker takes the first.
FLUX_DLL_LINK := -std=c11 -O2 -Wall -Wextra -Iinclude -Xassembler -I$(dir $(FLUX_DLL_KERNELS)) -shared -static-libgcc \
	-s -Wl,--gc-sections,--allow-multiple-definition packaging/flux_dll/create.c

flux-dll: flux-dll-linux flux-dll-windows

flux-dll-linux: $(FLUX_DLL_KERNELS)
	echo '{ global: $(FLUX_DLL_EXPORTS:%=%;) local: *; };' > $(FLUX_DLL)/exports.map
	$(CC) $(FLUX_DLL_LINK) $(STATIC_LIBRARY) -o $(FLUX_DLL)/libssb.so -fPIC -pthread -ldl -lm \
		-Wl,--no-undefined,--version-script=$(FLUX_DLL)/exports.map

flux-dll-windows: $(FLUX_DLL_KERNELS) windows-library
	printf '%s\n' EXPORTS $(FLUX_DLL_EXPORTS) > $(FLUX_DLL)/exports.def
	x86_64-w64-mingw32-gcc $(FLUX_DLL_LINK) target/x86_64-pc-windows-gnu/release/libinlay.a $(FLUX_DLL)/exports.def \
		-o $(FLUX_DLL)/ssb.dll -ldbghelp -lntdll -lole32 -luserenv -lws2_32

$(STATIC_LIBRARY): all ;

$(FLUX_DLL_KERNELS): $(STATIC_LIBRARY) | $(READY)
	rm -rf $(@D)
	PYTHONPATH=python $(TOOLS)python -m inlay precompile flux-dll --cache $(@D)/kernels --for $(FLUX_DLL_FOR)
	tar --create --format=ustar --file $@ --directory $(@D) kernels
