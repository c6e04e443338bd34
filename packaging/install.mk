# Installed forms of the library: for this machine, for Windows and for aarch64. docs/install.md describes them.

PREFIX ?= /usr/local
# Relative to PREFIX.
LIBDIR ?= lib

# The shell gets these as variables, so that a path may hold spaces and quotes.
install uninstall install-interface: export TO_PREFIX = $(DESTDIR)$(PREFIX)
install uninstall install-interface: export TO_LIB = $(TO_PREFIX)/$(LIBDIR)
HEADERS := $(wildcard include/*)
CMAKE_FILES := InlayConfig.cmake InlayConfigVersion.cmake
LIBDIR_TO_PREFIX = $(shell realpath -ms --relative-to="/$(LIBDIR)" /)
# Fills in the template $(1) and puts it in the folder $(2).
configure = sed 's|@VERSION@|$(VERSION)|; s|@MAJOR@|$(MAJOR)|; s|@UP@|$(LIBDIR_TO_PREFIX)|' packaging/$(1).in \
	> "$(2)/$(1)" && chmod 644 "$(2)/$(1)"

.PHONY: install uninstall install-interface windows-library windows aarch64 test-aarch64 debian-packages

install: all install-interface
	install -m 755 "$(LIBRARY)" "$$TO_LIB/libinlay.so.$(VERSION)"
	ln -sf libinlay.so.$(VERSION) "$$TO_LIB/$(SONAME)"
	ln -sf $(SONAME) "$$TO_LIB/libinlay.so"

# What is the same on every platform.
install-interface:
	$(if $(filter /%,$(LIBDIR)),$(error LIBDIR is $(LIBDIR); give it relative to PREFIX, such as lib64))
	umask 022 && mkdir -p "$$TO_PREFIX/include" "$$TO_LIB/pkgconfig" "$$TO_LIB/cmake/Inlay"
	install -m 644 $(HEADERS) "$$TO_PREFIX/include"
	$(call configure,inlay.pc,$$TO_LIB/pkgconfig)
	$(foreach file,$(CMAKE_FILES),$(call configure,$(file),$$TO_LIB/cmake/Inlay) &&) true

uninstall:
	rm -f $(HEADERS:%="$$TO_PREFIX/%") "$$TO_LIB/pkgconfig/inlay.pc"
	rm -f "$$TO_LIB/libinlay.so" "$$TO_LIB/$(SONAME)" "$$TO_LIB/libinlay.so.$(VERSION)"
	rm -rf "$$TO_LIB/cmake/Inlay"

# Where Rust does not come from rustup, cargo says which target is missing.
windows-library:
	-rustup --quiet target add x86_64-pc-windows-gnu
	cargo build --release --locked --target x86_64-pc-windows-gnu

# lld-link writes an import library in MSVC's format, which MinGW reads too.
windows: windows-library
	$(MAKE) install-interface DESTDIR= PREFIX=build/windows LIBDIR=lib
	install -D target/x86_64-pc-windows-gnu/release/inlay.dll build/windows/bin/inlay.dll
	gendef - build/windows/bin/inlay.dll > build/windows/lib/inlay.def
	lld-link /machine:x64 /def:build/windows/lib/inlay.def /out:build/windows/lib/inlay.lib

aarch64 test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER ?= aarch64-linux-gnu-gcc
aarch64:
	-rustup --quiet target add aarch64-unknown-linux-gnu
	cargo build --release --locked --target aarch64-unknown-linux-gnu
	$(MAKE) install BUILD=0 DESTDIR= PREFIX=build/aarch64 LIBDIR=lib \
		INLAY_LIBRARY=target/aarch64-unknown-linux-gnu/release/libinlay.so

test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER ?= qemu-aarch64 -L /usr/aarch64-linux-gnu
test-aarch64:
	-rustup --quiet target add aarch64-unknown-linux-gnu
	cargo test --release --locked --target aarch64-unknown-linux-gnu --lib ops::

# Needs root.
debian-packages:
	apt-get -o DPkg::Lock::Timeout=600 update
	apt-get -o DPkg::Lock::Timeout=600 install --yes --no-install-recommends \
		$$(grep -v '^#' packaging/debian-packages.txt)
