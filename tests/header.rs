//! The committed header is what cbindgen makes of the source. `make header` rewrites it.

use std::process::Command;

/// cbindgen knows no macros, so rustc expands them first.
fn expanded_source() -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env!("CARGO"))
        .args(["rustc", "--locked", "--lib", "--profile", "check", "--", "-Zunpretty=expanded"])
        .env("RUSTC_WORKSPACE_WRAPPER", concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/unstable-rustc"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // It would take any public constant for the ABI's.
    let source = String::from_utf8(output.stdout).unwrap().replace("pub const ", "const ");
    std::fs::write(&file, source.replace("const INLAY_", "pub const INLAY_").replace("const SSB_", "pub const SSB_"))
        .unwrap();
    file
}

/// Qt defines `slots` as a macro. So the header hides that while it is read, and C++ gets a second name for the field.
fn tolerating_qt(header: &str) -> String {
    let lines = header.lines().map(|line| match line.strip_suffix("*slots;") {
        Some(kind) => {
            format!("#ifdef __cplusplus\n  union {{ {}*slots, *slots_; }};\n#else\n{line}\n#endif\n", kind.trim_start())
        }
        None if line == "#include <stdint.h>" => format!("{line}\n\n#pragma push_macro(\"slots\")\n#undef slots\n"),
        None if line.ends_with("/* INLAY_H */") => format!("#pragma pop_macro(\"slots\")\n\n{line}\n"),
        None => format!("{line}\n"),
    });
    lines.collect()
}

#[test]
fn header_is_current() {
    let (config, source) = (cbindgen::Config::from_file("cbindgen.toml").unwrap(), expanded_source());
    let mut generated = Vec::new();
    cbindgen::Builder::new().with_config(config).with_src(&source).generate().unwrap().write(&mut generated);
    // The constants read INLAY_DEVICE_CPU, but `inlay_device` is the handle's name.
    let generated = String::from_utf8(generated).unwrap().replace("INLAY_DEVICE_KIND_", "INLAY_DEVICE_");
    let generated = tolerating_qt(&generated);
    if std::env::var_os("INLAY_WRITE_HEADER").is_some() {
        std::fs::write("include/inlay.h", &generated).unwrap();
    }
    assert!(std::fs::read_to_string("include/inlay.h").unwrap() == generated, "include/inlay.h is stale: make header");
}
