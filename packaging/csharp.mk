# The C# package. docs/csharp.md describes it.
.PHONY: nuget lint-csharp format-csharp

# SDK 8 brings netstandard2.1's reference assemblies along, so nothing comes from nuget.org. Without micromamba, an SDK
# on the PATH is used.
DOTNET_READY := $(if $(DOTNET)$(PACKED),,$(if $(shell command -v micromamba),build/dotnet))
DOTNET ?= $(if $(DOTNET_READY),$(CURDIR)/build/dotnet/lib/dotnet/dotnet,$(shell command -v dotnet))
export DOTNET
# The SDK then uses no network, makes no certificate and needs no ICU.
export DOTNET_CLI_TELEMETRY_OPTOUT := 1
export DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE := 1
export DOTNET_GENERATE_ASPNET_CERTIFICATE := false
export DOTNET_NOLOGO := 1
export DOTNET_SYSTEM_GLOBALIZATION_INVARIANT := 1
QUIETLY := --disable-build-servers --verbosity quiet
NO_SDK := C\# needs micromamba or the .NET SDK on the PATH

build/dotnet:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge dotnet-sdk=8.0.408

# PLATFORMS="windows aarch64" adds those builds to this machine's.
NUGET_FOLDER ?= build/nuget
nuget: all $(PLATFORMS) $(DOTNET_READY)
	$(or $(DOTNET),$(error $(NO_SDK))) pack csharp $(QUIETLY) --output "$(NUGET_FOLDER)" -p:Version=$(VERSION) \
		-p:NativeLibrary="$$(realpath "$(LIBRARY)")" $(PLATFORMS:%=-p:With_%=true)

# The analysers and the check of the formatting are part of the compiler. The tests' program builds the package too.
lint-csharp: $(DOTNET_READY)
	$(if $(DOTNET),$(DOTNET) build tests/csharp $(QUIETLY),@echo "Skipped: $(NO_SDK)")

format-csharp: $(DOTNET_READY)
	$(if $(DOTNET),$(DOTNET) format whitespace --folder --include csharp/ tests/csharp/)
