//! Results on standard output; the log, traces and progress bars on standard error.

pub(crate) mod load_bar;
pub(crate) mod logging;
pub(crate) mod trace;

/// `println!` for results. That one panics on a closed pipe, and restoring SIGPIPE would let any closed socket kill
/// the server.
macro_rules! say {
    ($($argument:tt)*) => { $crate::output::print(&(format!($($argument)*) + "\n")) };
}

/// The fields of two JSON objects as one.
pub fn joined(mut object: serde_json::Value, more: serde_json::Value) -> serde_json::Value {
    if let (Some(fields), serde_json::Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

/// Ends the process quietly if the reader has left, as `head` does.
pub fn print(text: &str) {
    match std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes()) {
        Ok(()) => {}
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => {
            tracing::error!("cannot write to standard output: {error}");
            std::process::exit(1)
        }
    }
}
