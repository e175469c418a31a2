//! A checkpoint's JSON files, with checked look-up.

use std::path::{Path, PathBuf};

use cuesta_formats::quoted;
use serde_json::{Map, Value};

use crate::Error;

/// Well above the largest tokenizer.json, which has about 35 MB.
const MAX_FILE_BYTES: u64 = 256 << 20;
/// Bounds every size, so that a product of three cannot overflow.
const MAX_SIZE: u64 = 1 << 20;

/// A JSON object and the file that it is from. A null counts as absent.
pub(super) struct Config {
    path: PathBuf,
    pub keys: Map<String, Value>,
}

/// A small text file without its byte-order mark, or `None` if there is no such file.
pub(super) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    match path.metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        Ok(file) if !file.is_file() || file.len() > MAX_FILE_BYTES => {
            return Err(Error::checkpoint(path, format!("expected a file of at most {MAX_FILE_BYTES} bytes")));
        }
        _ => {}
    }
    let text = std::fs::read_to_string(path).map_err(Error::io(path))?;
    if text.starts_with("version https://git-lfs") {
        return Err(Error::checkpoint(path, "this is a git-lfs pointer; run `git lfs pull`"));
    }
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}

impl Config {
    /// The object in a file; empty if there is no such file.
    pub fn read(path: PathBuf) -> Result<Config, Error> {
        let text = read_text(&path)?;
        Config::parse(path, text.as_deref().unwrap_or("{}"))
    }

    pub fn parse(path: PathBuf, text: &str) -> Result<Config, Error> {
        match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(keys) => Ok(Config { path, keys }),
            Err(error) => Err(Error::checkpoint(&path, format!("not a JSON object: {error}"))),
        }
    }

    pub fn of_model(folder: &Path) -> Result<Config, Error> {
        Config::read(folder.join("config.json"))?.flattened()
    }

    /// config.json as one level: the keys of `text_config`, and then of the rope settings, override the outer ones.
    pub fn flattened(self) -> Result<Config, Error> {
        let mut config = self;
        if config.keys.is_empty() {
            return Err(config.error("the file is missing or holds no settings"));
        }
        for section in ["text_config", "rope_scaling", "rope_parameters"] {
            if let Some(Value::Object(inner)) = config.keys.remove(section) {
                config.keys.extend(inner.into_iter().filter(|(_, value)| !value.is_null()));
            }
        }
        Ok(config)
    }

    pub fn error(&self, cause: impl Into<String>) -> Error {
        Error::checkpoint(&self.path, cause)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.keys.get(key).filter(|value| !value.is_null())
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }

    /// The key's value through `read`, which fails unless it is `expected`.
    fn typed<T>(&self, key: &str, expected: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<T>, Error> {
        let wrong =
            |value: &Value| self.error(format!("{key} must be {expected}, but is {}", quoted(&value.to_string())));
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn optional_count(&self, key: &str, limit: u64) -> Result<Option<usize>, Error> {
        let read = |value: &Value| value.as_u64().filter(|count| (1..=limit).contains(count)).map(|x| x as usize);
        self.typed(key, &format!("an integer from 1 to {limit}"), read)
    }

    pub fn size(&self, key: &str) -> Result<usize, Error> {
        self.optional_count(key, MAX_SIZE)?.ok_or_else(|| self.error(format!("{key} is missing")))
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize, Error> {
        Ok(self.optional_count(key, MAX_SIZE)?.unwrap_or(default))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>, Error> {
        self.typed(key, "a positive number", |value| {
            value.as_f64().map(|x| x as f32).filter(|x| x.is_normal() && *x > 0.0)
        })
    }

    /// One integer or a list of them; empty if the key is absent.
    pub fn integers(&self, key: &str) -> Result<Vec<u32>, Error> {
        let read = |value: &Value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().map(|item| u32::try_from(item.as_u64()?).ok()).collect()
        };
        Ok(self.typed(key, "a whole number or a list of them", read)?.unwrap_or_default())
    }

    /// Fails if the key is present with another value than the one that a GGUF implies.
    pub fn expect(&self, key: &str, implied: impl Into<Value>) -> Result<(), Error> {
        let implied = implied.into();
        self.typed(key, &format!("{implied} to be imported"), |value| (*value == implied).then_some(())).map(drop)
    }
}
