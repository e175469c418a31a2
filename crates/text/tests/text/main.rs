//! The crate's public behaviour, on a vocabulary small enough to check by eye.

mod template;
mod tokenizer;

use cuesta_formats::Metadata;
use cuesta_text::{Tokenizer, byte_spelling};

const MERGES: [&str; 8] = ["b c", "a b", "a a", "aa aa", "Ġ Ġ", "ĠĠ ĠĠ", "Ġ a", "ab c"];
const WHOLE_WORD: u32 = 264;
const END_OF_TEXT: u32 = 265;
const START: u32 = 266;
const END: u32 = 267;
const THINK: u32 = 268;
const PADDING: u32 = 269;

/// Ids below 256 are bytes; then come the results of `MERGES`, and the tokens named above.
fn metadata(pre_tokenizer: &str) -> Metadata {
    let mut tokens: Vec<String> = (0..=255).map(|byte| byte_spelling(byte).into()).collect();
    tokens.extend(MERGES.map(|merge| merge.replace(' ', "")));
    tokens.extend(["xyz", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "[PAD]"].map(String::from));
    let mut types = vec![1; END_OF_TEXT as usize];
    types.extend([3, 3, 3, 4, 5]);

    let mut metadata = Metadata::new();
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", pre_tokenizer);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.merges", MERGES.map(String::from).to_vec());
    metadata.insert("tokenizer.ggml.bos_token_id", END_OF_TEXT);
    metadata.insert("tokenizer.ggml.eos_token_id", END);
    metadata
}

fn tokenizer(pre_tokenizer: &str) -> Tokenizer {
    Tokenizer::from_metadata(&metadata(pre_tokenizer)).unwrap()
}

fn random_text(random: &mut fastrand::Rng, pieces: &[&str]) -> String {
    (0..random.usize(..24)).map(|_| pieces[random.usize(..pieces.len())]).collect()
}
