//! The layout of `--help`: examples first, then the common flags, then the others by group.

use clap::{Arg, Command};

const TEMPLATE: &str = "{about}\n\n{before-help}{usage-heading} {usage}\n\n{all-args}";
const LONGER_CONTEXTS: &str = "Longer contexts";

/// These stand first, under "Options", in the commands that have groups.
const COMMON: [&str; 20] = [
    "prompt",
    "image",
    "system",
    "host",
    "port",
    "open",
    "api-key",
    "all-models",
    "max-context",
    "reasoning-effort",
    "temperature",
    "max-tokens",
    "device",
    "gpu",
    "vram-limit-mib",
    "ram-limit-mib",
    "config",
    "url",
    "budget",
    "json",
];

/// The command, or nothing for the program itself; the arguments; what they do.
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("", "plan", "Which model suits this PC, and how fast it would be"),
    ("", "serve", "Choose and download a model, then serve it with a chat page"),
    ("", "connect claude", "Point a coding agent at the running server"),
    ("", "run -p Hello", "Ask in the terminal"),
    ("", "list", "The models on this PC, and the disk space in use"),
    ("serve", "serve", "The best model on this PC; the first run asks which to download"),
    ("serve", "serve qwen3.6 --open", "Download it if need be, and open the chat page"),
    ("serve", "serve model.gguf --max-context 65536", "A file of your own"),
    ("serve", "serve --all-models", "Every model on this PC, each loaded on request"),
    ("serve", "serve --host 0.0.0.0 --api-key KEY", "For other machines too"),
    ("connect", "connect claude", "Print the settings for Claude Code"),
    ("connect", "connect codex --write", "Add them to Codex's file"),
    ("run", "run", "Chat, with the running server if there is one"),
    ("run", "run starter -p Hello", "One answer"),
    ("run", "run --image photo.jpg -p Describe", "Ask about an image"),
    ("plan", "plan", "Rank the models for this PC"),
    ("plan", "plan --vram-limit-mib 12288 --ram-limit-mib 28000", "For a 12 GB GPU and 32 GB of RAM"),
    ("plan", "plan q2_0", "One model in detail"),
    ("plan", "plan OWNER/REPO:Q4_K_M", "A file on the hub, from its header"),
    ("pull", "pull", "List the short names"),
    ("pull", "pull q2_0", "The weights, the draft layer and the vision encoder"),
    ("pull", "pull OWNER/REPO:Q4_K_M --no-mmproj", "Any GGUF on the hub, for text only"),
    ("list", "list", "Ours, and those of LM Studio, Ollama, llama.cpp, Strata and Hugging Face"),
    ("rm", "rm starter", "Delete its download and its import"),
    ("rm", "rm q2_0 --dry-run", "Show which files would go"),
    ("status", "status", "Every server that runs from this CUESTA_HOME"),
    ("stop", "stop", "End the server in order, as Ctrl-C does"),
    ("inspect", "inspect model.gguf --tensors", "Its sizes and formats, and every tensor"),
    ("score", "score model.gguf --text book.txt", "A text's perplexity"),
    ("bench", "bench starter --depth 512", "A model's speed"),
    ("bench", "bench --synthetic qwen3.6", "The same with random weights, and no download"),
    ("calibrate", "calibrate", "Time a few settings in the running server"),
    ("conversations", "conversations --clear", "Delete all that are stored"),
    ("devices", "devices --json", "For a script"),
    ("doctor", "doctor --full", "Also test the kernels, and write cuesta-report.txt"),
    ("selftest", "selftest --gpu 1", "Check another GPU than the default"),
    ("completions", "completions bash", "For `source <(...)` in ~/.bashrc"),
];

pub fn arrange(program: Command) -> Command {
    with_examples(program, "").mut_subcommands(|command| {
        let (name, has_groups) = (command.get_name().to_owned(), command.get_arguments().any(has_heading));
        with_examples(command, &name).mut_args(|flag| if has_groups { regroup(flag) } else { flag })
    })
}

fn has_heading(flag: &Arg) -> bool {
    flag.get_help_heading().is_some()
}

fn stretches_context(flag: &Arg) -> bool {
    flag.get_long().is_some_and(|name| name.starts_with("rope-") || name.starts_with("yarn-"))
}

/// A flag's heading in the reference, where the common flags stay in their groups.
#[cfg(test)]
pub fn group(flag: &Arg) -> Option<&str> {
    if stretches_context(flag) {
        Some(LONGER_CONTEXTS)
    } else {
        flag.get_help_heading().filter(|_| !flag.is_positional())
    }
}

fn regroup(flag: Arg) -> Arg {
    let Some(name) = flag.get_long() else { return flag };
    match COMMON.iter().position(|common| *common == name) {
        Some(place) => flag.help_heading(None).display_order(place),
        None if stretches_context(&flag) => flag.help_heading(LONGER_CONTEXTS),
        None if has_heading(&flag) => flag,
        None => flag.help_heading("More options"),
    }
}

/// A command's examples, as lines for a shell.
pub fn examples(name: &str) -> impl Iterator<Item = String> {
    let examples = EXAMPLES.iter().filter(move |example| example.0 == name);
    let width = examples.clone().map(|example| example.1.len()).max().unwrap_or(0);
    examples.map(move |(_, words, purpose)| format!("cuesta {words:width$}  # {purpose}"))
}

fn with_examples(command: Command, name: &str) -> Command {
    let lines: String = examples(name).map(|line| format!("\n  {line}")).collect();
    let header = *command.get_styles().get_header();
    command.before_help(format!("{header}Examples:{header:#}{lines}")).help_template(TEMPLATE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        for command in crate::program().get_subcommands() {
            assert!(EXAMPLES.iter().any(|example| example.0 == command.get_name()), "{}", command.get_name());
        }
        for (_, words, _) in EXAMPLES {
            crate::program().no_binary_name(true).try_get_matches_from(words.split(' ')).unwrap();
        }
    }

    #[test]
    fn examples_come_first_and_common_flags_before_every_group() {
        let help = crate::program().find_subcommand_mut("serve").unwrap().render_help().to_string();
        let order = [
            "Examples:",
            "Usage:",
            "Options:",
            " --port <",
            " --max-context <",
            " --config <",
            "More options:",
            "Engine:",
        ];
        let places = order.map(|text| help.rfind(&format!("\n{text}")).or(help.rfind(text)).unwrap());
        assert!(places.is_sorted(), "{places:?} in {help}");
    }
}
