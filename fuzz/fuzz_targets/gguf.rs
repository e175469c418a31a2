//! A model file: its header, and the tokenizer, template and program that are built from it.

#![no_main]

use std::sync::LazyLock;

use cuesta_formats::Gguf;
use cuesta_text::{Chat, ChatTemplate, Tokenizer};
use serde_json::json;
use tempfile::NamedTempFile;

/// Zeros follow the input, so that a header alone is a whole file.
const FILE_BYTES: u64 = 8 << 20;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    std::fs::write(FILE.path(), bytes).unwrap();
    if bytes.len() % 2 == 0 {
        FILE.as_file().set_len(FILE_BYTES).unwrap();
    }
    let Ok(file) = Gguf::open(FILE.path()) else { return };
    let _ = cuesta_model::build(file.header(), &Default::default());
    let Ok(tokenizer) = Tokenizer::from_metadata(file.header().metadata()) else { return };
    let _ = tokenizer.encode("a é <|im_end|> 12", true).map(|tokens| tokenizer.decode(&tokens));
    let chat = Chat { messages: vec![json!({"role": "user", "content": "a"})], ..Chat::default() };
    let _ = ChatTemplate::from_metadata(file.header().metadata()).map(|template| template.encode(&tokenizer, &chat));
});
