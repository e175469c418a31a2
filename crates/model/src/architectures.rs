//! A file for each architecture, which describes it as a [`Program`](crate::Program).

pub(crate) mod granitemoe;
pub(crate) mod qwen;
pub(crate) mod qwen35moe;
pub(crate) mod qwen3moe;
pub(crate) mod qwen3next;
pub(crate) mod qwen4exp;
