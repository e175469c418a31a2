//! A vocabulary of the release's size that can spell any text, byte by byte.

use cuesta_formats::Metadata;
use cuesta_text::byte_spelling;

pub(crate) const SIZE: usize = 248_320;
/// The first control token.
pub(crate) const END_OF_TEXT: u32 = 248_044;
const END_OF_TURN: u32 = END_OF_TEXT + 2;
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;

const CHAT_TEMPLATE: &str = "\
{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub(crate) fn add_placeholder(metadata: &mut Metadata) {
    let mut tokens: Vec<String> = (0..=255).map(|byte| byte_spelling(byte).into()).collect();
    // llama.cpp refuses a vocabulary with no merges.
    tokens.push("ab".into());
    tokens.extend((tokens.len()..END_OF_TEXT as usize).map(|id| format!("[{id}]")));
    let mut types = vec![NORMAL; tokens.len()];
    tokens.extend(["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(String::from));
    tokens.extend((tokens.len()..SIZE).map(|id| format!("<|special_{id}|>")));
    types.resize(SIZE, CONTROL);

    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", "qwen35");
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.merges", vec!["a b".to_owned()]);
    metadata.insert("tokenizer.ggml.eos_token_id", END_OF_TURN);
    metadata.insert("tokenizer.ggml.padding_token_id", END_OF_TEXT);
    metadata.insert("tokenizer.ggml.bos_token_id", END_OF_TEXT);
    metadata.insert("tokenizer.ggml.add_bos_token", false);
    metadata.insert("tokenizer.chat_template", CHAT_TEMPLATE);
}
