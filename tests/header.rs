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

/// The header's sections, each with the first of its calls in src/abi.
const SECTIONS: &[(&str, &str)] = &[
    ("inlay_abi_version", "The version, errors, and retiring a handle"),
    ("inlay_runtime_create", "The runtime's settings, and what a machine has"),
    ("inlay_device_create", "Memory and streams for a host without a CUDA toolkit"),
    ("lm_model_open", "Language models: opening and loading"),
    ("lm_chat_memory_size", "Language models: chat, from text to text"),
    ("lm_tokenize", "Language models: the tokenizer and the checkpoint's settings"),
    ("lm_prefill", "Language models: prefill, decode, sampling and slots"),
    ("lm_draft", "Language models: speculation"),
    ("mbert_model_open", "ModernBERT: embedding and reranking"),
    ("flux_model_open", "FLUX.1: the transformer and its sampler"),
    ("flux_text_model_open", "FLUX.1: the text encoders"),
    ("flux_vae_model_open", "FLUX.1: the VAE"),
    ("flux_pipeline_generate", "FLUX.1: from a prompt to pixels, with the models above"),
    ("flux_blocks_double", "FLUX.1: blocks on your weights"),
    ("m3_model_open", "Mamba-3: models and saved states"),
    ("m3_engine_workspace_size", "Mamba-3: inference"),
    ("m3_trainer_initialize", "Mamba-3: training"),
    ("m3_mixer_activations_size", "Mamba-3: the mixer alone"),
    ("ssb_engine_forward", "FLUX.1's single-stream block"),
    ("ssb_workspace_size", "The Flux DLL's exports"),
    ("gdn_verify", "One layer of Gated DeltaNet"),
    ("ssd_prefill", "One layer of Mamba-2"),
];

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|sign: char| !sign.is_alphanumeric() && sign != '_').filter(|word| !word.is_empty())
}

/// A constant, a type or a call, with its comment.
struct Declaration<'a> {
    text: &'a str,
    code: String,
    name: String,
}

impl<'a> Declaration<'a> {
    fn new(text: &'a str) -> Self {
        let code = String::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//")));
        let name = words(code.split('(').next().unwrap()).last().unwrap().to_owned();
        Self { text, code, name }
    }

    /// Enums cross the ABI as integers, so only comments name them.
    fn needs(&self, other: &Self) -> bool {
        words(if other.code.starts_with("typedef enum") { self.text } else { &self.code }).any(|it| it == other.name)
    }

    /// The order in which a host makes a family's calls: on the model, on a config, on the engine, and at its end.
    fn stage(&self) -> u8 {
        match &self.name {
            name if name.starts_with("inlay_") || name.contains("_model_") => 0,
            _ if words(&self.code).any(|word| word == "config") => 1,
            name if name.ends_with("_destroy") || name.ends_with("_last_error") => 3,
            _ => 2,
        }
    }

    /// Writes it after those of the `waiting` types that it needs, and before its init call.
    fn write(self, waiting: &mut Vec<Self>, header: &mut String) {
        let init = waiting.iter().position(|other| other.name == format!("{}_init", self.name));
        let init = init.map(|index| waiting.remove(index));
        while let Some(index) = waiting.iter().position(|other| self.needs(other)) {
            waiting.remove(index).write(waiting, header);
        }
        [Some(self), init].into_iter().flatten().for_each(|written| *header += &format!("{}\n\n", written.text));
    }
}

/// cbindgen writes all the types and then all the calls. A reader wants those of one job together.
fn in_sections(header: &str) -> String {
    const EXTERN_C: &str = "#ifdef __cplusplus\nextern \"C\" {\n#endif // __cplusplus\n\n";
    let (start, rest) = header.split_at(header.find("\n// ").unwrap() + 1);
    let (body, end) = rest.split_at(rest.rfind("#ifdef __cplusplus").unwrap());
    let (types, calls) = body.split_once(EXTERN_C).unwrap();
    let [types, calls] = [types, calls].map(|text| text.split_terminator("\n\n").map(Declaration::new));
    // What every family shares stays at the top: the macros, the callbacks and the `inlay_` enums.
    let (mut waiting, shared): (Vec<_>, Vec<_>) = types.partition(|it| {
        it.code.starts_with("typedef struct") || it.code.starts_with("typedef enum") && !it.name.starts_with("inlay_")
    });
    let (inits, mut calls): (Vec<_>, Vec<_>) = calls.partition(|call| call.name.ends_with("_init"));
    waiting.extend(inits);

    let mut header = format!("{start}{EXTERN_C}");
    shared.into_iter().for_each(|it| header += &format!("{}\n\n", it.text));
    let firsts = SECTIONS.iter().map(|(first, _)| calls.iter().position(|call| call.name == *first).expect(first));
    let bounds = Vec::from_iter(firsts.chain([calls.len()]));
    for ((_, title), bounds) in SECTIONS.iter().zip(bounds.windows(2)) {
        header += &format!("// {:=<117}\n\n", format!("==== {title} "));
        let mut section = Vec::from_iter(calls.drain(..bounds[1] - bounds[0]));
        section.sort_by_key(Declaration::stage);
        section.into_iter().for_each(|call| call.write(&mut waiting, &mut header));
    }
    let left = Vec::from_iter(waiting.iter().chain(&calls).map(|it| &it.name));
    assert!(left.is_empty(), "no section has {left:?}");
    header + end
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
    let generated = tolerating_qt(&in_sections(&generated));
    if std::env::var_os("INLAY_WRITE_HEADER").is_some() {
        std::fs::write("include/inlay.h", &generated).unwrap();
    }
    assert!(std::fs::read_to_string("include/inlay.h").unwrap() == generated, "include/inlay.h is stale: make header");
}
