//! Says what a file is when it is not a GGUF, and what to do about it.

/// Describes a file from its first bytes.
pub(crate) fn describe(file: &[u8]) -> String {
    let start = &file[..file.len().min(512)];
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start().to_ascii_lowercase();
    let starts = |magics: &[&[u8]]| magics.iter().any(|magic| start.starts_with(magic));
    let description = if start.is_empty() {
        "it is empty; download it again"
    } else if start.iter().all(|&byte| byte == 0) {
        "it starts with zeros, as an unfinished download does; download it again"
    } else if text.starts_with(b"version https://git-lfs") {
        "it is a git-lfs pointer; run `git lfs pull`, or use `cuesta pull`"
    } else if text.starts_with(b"<") {
        "it is an HTML or XML page, probably saved in place of the download; use `cuesta pull`"
    } else if start.get(4..9) == Some(b"\0\0\0\0{") {
        "it is a safetensors file; name the folder that holds it and config.json, to import that"
    } else if text.starts_with(b"{") {
        "it is JSON; name a .gguf file or a checkpoint's folder"
    } else if starts(&[b"PK\x03\x04", b"\x80\x02"]) {
        "it is a zip archive or a PyTorch checkpoint; use the model's GGUF or safetensors files"
    } else if starts(&[b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"7z\xbc\xaf", b"BZh", b"Rar!"]) {
        "it is a compressed archive; unpack it first"
    } else if starts(&[b"lmgg", b"fmgg", b"tjgg"]) {
        "it is in the GGML format that preceded GGUF; use a newer release of the model"
    } else if start.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()) {
        let line = start.split(|&byte| byte == b'\n').next().unwrap_or_default();
        return format!("it is text, starting {}", crate::quoted(String::from_utf8_lossy(line).trim()));
    } else {
        return format!("it starts with the bytes {:02x?}, not with \"GGUF\"", &start[..start.len().min(4)]);
    };
    description.to_owned()
}
