//! The committed header is what cbindgen makes of the source. `make header` rewrites it.

#[test]
fn header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let mut generated = Vec::new();
    cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate().unwrap().write(&mut generated);
    // The constants read INLAY_DEVICE_CPU, but `inlay_device` is the handle's name.
    let generated = String::from_utf8(generated).unwrap().replace("INLAY_DEVICE_KIND_", "INLAY_DEVICE_");
    if std::env::var_os("INLAY_WRITE_HEADER").is_some() {
        std::fs::write("include/inlay.h", &generated).unwrap();
    }
    assert!(std::fs::read_to_string("include/inlay.h").unwrap() == generated, "include/inlay.h is stale: make header");
}
