//! The one check on a setting that is about to have no effect: one for access or for the weights is refused instead.

use anyhow::bail;

use super::flags::nearest;
use super::foreign_flags;
use super::setting::Setting;

/// A slip in one of these would open the server, or write to a disk that was to be left alone.
const GUARDED: [&str; 3] = ["api-key", "api-key-file", "conversation-disk-mib"];
const KEY_ADVICE: &str = "give keys with api-key, api-key-file or CUESTA_API_KEY";
/// Words of a name that no program is known to use, each with a flag that has the right advice.
const KIN: [(&str, &str); 5] = [
    ("ssl", "ssl-key-file"),
    ("tls", "ssl-key-file"),
    ("https", "ssl-key-file"),
    ("lora", "lora"),
    ("adapter", "lora"),
];

/// For a setting that no command takes. The error holds no value, nor a key that has run into the name.
pub fn check_unused(setting: &Setting) -> anyhow::Result<()> {
    let name = setting.name.to_ascii_lowercase().replace('_', "-");
    if foreign_flags::find(&setting.name).is_some() {
        return Ok(());
    }
    let words = || name.split(|letter: char| !letter.is_ascii_alphanumeric());
    let written = &setting.written;
    if words().collect::<String>().contains("apikey") {
        let end = written.to_ascii_lowercase().find("key").map_or(0, |at| at + "key".len());
        let rest = if end < written.len() { "..." } else { "" };
        bail!("there is no setting {}{rest}; {KEY_ADVICE}", &written[..end]);
    }
    if setting.truth() == Some(false) && foreign_flags::alternative_to(&name).is_some() {
        return Ok(());
    }
    let kin = || KIN.iter().find(|(word, _)| words().any(|other| other == *word)).map(|(_, flag)| *flag);
    if let Some(advice) = foreign_flags::alternative_to(&name).or_else(|| foreign_flags::alternative_to(kin()?)) {
        bail!("{written} is not supported; {advice}");
    }
    if words().any(|word| ["auth", "password"].contains(&word)) {
        bail!("there is no setting {written}; {KEY_ADVICE}");
    }
    match nearest(&name, GUARDED.into_iter()).filter(|meant| name.len() + 2 >= meant.len()) {
        Some(meant) => bail!("there is no setting {written}; did you mean {meant}?"),
        None => Ok(()),
    }
}
