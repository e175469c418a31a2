//! Tokenizer, chat template and streamed text.
