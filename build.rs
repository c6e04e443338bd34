//! Gives the library a soname, and rebuilds it when an embedded kernel changes.

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libinlay.so.{}", env!("CARGO_PKG_VERSION_MAJOR"));
    }
}
