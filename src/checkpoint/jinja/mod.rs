//! Jinja as transformers sets it up for chat templates.

mod clock;
mod json;
mod nesting;
mod signs;
mod source;

use crate::host::{Hazard, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

type Rendered = std::result::Result<String, Error>;

/// The source of an error that a template has raised on purpose.
#[derive(Debug, thiserror::Error)]
#[error("raise_exception")]
struct Raised;

/// The crate has thread-locals with destructors, and recurses, so call this [`apart`](crate::host::apart).
pub fn render(template: &str, variables: Value, fuel: u64) -> Result<Rendered> {
    static FIRST_TEMPLATE: Hazard = Hazard::new("rendering the first chat template");
    // The crate fills its statics when a template first needs them.
    FIRST_TEMPLATE.once(|| {
        let _ = run("{{ 1 }}{{ [1] | join }}", Value::UNDEFINED, fuel);
        Ok(())
    })?;
    Ok(run(template, variables, fuel))
}

fn run(template: &str, variables: Value, fuel: u64) -> Rendered {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    let ((source, nesting), mut jinja) = (source::prepare(template, &syntax)?, Environment::new());
    jinja.set_syntax(syntax);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_fuel(Some(fuel));
    jinja.set_recursion_limit(nesting.recursion_limit()?);
    jinja.add_filter(source::SNAPSHOT, |state: &State, value: &Value| source::snapshot(state, value, 0));
    jinja.add_filter("tojson", json::dumps);
    jinja.add_filter("e", signs::escape);
    jinja.add_filter("escape", signs::escape);
    jinja.add_filter("title", signs::title);
    // The crate's own take None for iterable, and neither a string nor a map for a sequence.
    for name in ["iterable", "sequence"] {
        jinja.add_test(name, |value: &Value| !value.is_none() && value.try_iter().is_ok());
    }
    jinja.add_function("strftime_now", clock::format_now);
    jinja.add_function("raise_exception", |message: String| -> Rendered { Err(invalid(message).with_source(Raised)) });
    jinja.render_str(&source, variables)
}

pub fn was_raised(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|source| source.is::<Raised>())
}

/// The keys and values of a map.
pub fn pairs(map: &Value) -> impl Iterator<Item = (Value, Value)> {
    map.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten()
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}
