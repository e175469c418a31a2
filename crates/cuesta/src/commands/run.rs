//! `cuesta run`: a chat in the terminal, or one answer.

mod remote;

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, bail};
use cuesta_engine::Life;
use cuesta_image::Image;
use cuesta_server::{
    BODY_LIMIT, Conversation, CutOff, Delta, Effort, Ending, Fragment, Message, Role, ServedModel, Task, TaskInput,
};

use self::remote::RemoteModel;
use crate::flags::numbers::{LARGE, whole};
use crate::flags::serving::ServingFlags;
use crate::flags::supervision::SupervisionFlags;
use crate::flags::vision::read_image;

#[derive(clap::Args)]
pub struct Args {
    /// Answer this and exit; - reads up to 32 MiB of UTF-8 from standard input
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// An image to show before the first message; may be given several times
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, requires = "prompt", conflicts_with_all = ["system", "reasoning_effort"])]
    raw: bool,
    /// The most tokens in an answer, reasoning included [default: the room left]
    #[arg(short = 'n', long, value_name = "TOKENS", value_parser = whole(1..=LARGE))]
    max_tokens: Option<usize>,
    /// How long the model thinks first [default: its template's]
    #[arg(long, value_name = "none|low|medium|high")]
    reasoning_effort: Option<Effort>,
    /// The server to ask; none loads the model here [default: one that runs from this CUESTA_HOME and has the model]
    #[arg(long, value_name = "URL|none")]
    url: Option<String>,
    /// The server's key, if it has one [default: $CUESTA_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    supervision: SupervisionFlags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let prompt = match args.prompt.as_deref() {
        Some("-") => Some(read_input(|input, bytes| input.read_to_end(bytes))?.unwrap_or_default()),
        prompt => prompt.map(String::from),
    };
    if prompt.as_ref().is_some_and(String::is_empty) {
        bail!("the prompt is empty; give some text, or leave out --prompt to chat");
    }
    let images = args.image.iter().map(|path| read_image(path)).collect::<Result<_, _>>()?;
    let model = match RemoteModel::find(&args)? {
        Some(model) => ChatModel::Remote(model),
        None => ChatModel::Own(Box::new(args.supervision.load_alone(&args.serving, !args.raw)?)),
    };
    let mut chat = TerminalChat { model, args: &args, turns: Vec::new(), images };
    match prompt {
        Some(prompt) if args.raw => chat.answer(TaskInput::Text(prompt)).map(drop),
        Some(prompt) => chat.take_turn(prompt),
        None => chat.converse(),
    }
}

enum ChatModel {
    Own(Box<ServedModel>),
    Remote(RemoteModel),
}

struct TerminalChat<'a> {
    model: ChatModel,
    args: &'a Args,
    turns: Vec<Message>,
    /// For the next message.
    images: Vec<Image>,
}

impl TerminalChat<'_> {
    fn converse(&mut self) -> anyhow::Result<()> {
        let interactive = io::stdin().is_terminal();
        if interactive {
            let model = match &self.model {
                ChatModel::Own(model) => format!("{:?} on {}", model.name, model.engine.device_name()),
                ChatModel::Remote(model) => format!("The server at {}", model.url),
            };
            writeln!(io::stderr(), "{model}. End a line with \\ to go on.")?;
            writeln!(io::stderr(), "/image FILE adds an image to the next message; /clear forgets; /exit leaves.")?;
        }
        while let Some(text) = read_message(interactive)? {
            match text.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/clear" => (self.turns, self.images) = Default::default(),
                _ => match self.take_line(text) {
                    Err(error) if interactive && !error.is::<io::Error>() && self.can_go_on() => {
                        writeln!(io::stderr(), "error: {error}. The message was dropped; /clear starts anew.")?;
                    }
                    outcome => outcome?,
                },
            }
        }
        Ok(())
    }

    /// An engine that is being restarted takes the next message once it is back.
    fn can_go_on(&self) -> bool {
        !matches!(&self.model, ChatModel::Own(model) if matches!(model.engine.life(), Life::Ended(_)))
    }

    fn take_line(&mut self, text: String) -> anyhow::Result<()> {
        let Some(path) = text.trim_start().strip_prefix("/image ") else { return self.take_turn(text) };
        // A terminal quotes the name of a file that is dropped on it.
        let image = read_image(path.trim().trim_matches(['"', '\'']).as_ref());
        self.images.push(image.map_err(|error| anyhow::anyhow!("{error:#}"))?);
        Ok(())
    }

    fn take_turn(&mut self, text: String) -> anyhow::Result<()> {
        let images = self.images.drain(..).map(|image| (0, image)).collect();
        let question = Message { images, ..Message::new(Role::User, text) };
        let system = self.args.system.iter().map(|text| Message::new(Role::System, text));
        let messages = system.chain(self.turns.iter().chain([&question]).cloned()).collect();
        let conversation = Conversation { messages, effort: self.args.reasoning_effort, ..Conversation::default() };
        let answer = self.answer(TaskInput::Conversation(conversation))?;
        self.turns.extend([question, answer]);
        Ok(())
    }

    fn answer(&self, input: TaskInput) -> anyhow::Result<Message> {
        let mut reply = Reply::default();
        match &self.model {
            ChatModel::Own(model) => self.generate(model, input, &mut reply)?,
            ChatModel::Remote(model) => model.answer(self.args, input, &mut reply)?,
        }
        let Reply { reasoning, content } = reply;
        Ok(Message {
            reasoning: (!reasoning.is_empty()).then_some(reasoning),
            ..Message::new(Role::Assistant, content)
        })
    }

    fn generate(&self, model: &ServedModel, input: TaskInput, reply: &mut Reply) -> anyhow::Result<()> {
        let sampling = model.sampling_for(&input).clone();
        let task = Task { max_tokens: self.args.max_tokens, ..Task::new(input, sampling) };
        for delta in model.start(task)?.into_iter().flatten() {
            match delta {
                Delta::Progress(_) => {}
                Delta::Output { pieces, .. } => {
                    for piece in pieces {
                        match piece {
                            Fragment::Reasoning(text) => reply.add_reasoning(&text),
                            Fragment::Content(text) => reply.add_content(&text)?,
                            // No tools are declared, so none can be called.
                            Fragment::Call(_) | Fragment::Arguments(_) | Fragment::CallEnd => {}
                        }
                    }
                }
                Delta::Finished(ending, summary) => {
                    let repeated = matches!(ending, Ending::CutOff(CutOff::Repetition));
                    reply.finish(&summary.to_string(), matches!(ending, Ending::CutOff(_)), repeated)?;
                }
                Delta::Failed(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

/// An answer, which is printed as it comes: its text on standard output, and its reasoning on standard error.
#[derive(Default)]
struct Reply {
    reasoning: String,
    content: String,
}

impl Reply {
    fn add_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            show_reasoning(text);
            self.reasoning += text;
        }
    }

    fn add_content(&mut self, text: &str) -> io::Result<()> {
        if self.content.is_empty() && !self.reasoning.is_empty() && !text.is_empty() {
            show_reasoning("\n\n");
        }
        self.content += text;
        show(io::stdout(), text)
    }

    fn finish(&self, summary: &str, is_cut_off: bool, repeated: bool) -> io::Result<()> {
        show(io::stdout(), "\n")?;
        let cut = match (repeated, is_cut_off) {
            (true, _) => "; stopped, as it kept repeating itself",
            (_, true) => "; cut off by --max-tokens or --max-context",
            _ => "",
        };
        tracing::info!("{summary}{cut}");
        Ok(())
    }
}

/// A terminal gets no control characters, with which a model's text could command it.
fn show(mut output: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    let raw = !output.is_terminal();
    let text: String = text.chars().filter(|&c| raw || !c.is_control() || matches!(c, '\n' | '\t')).collect();
    output.write_all(text.as_bytes())?;
    output.flush()
}

/// The answer matters more than its reasoning, so a closed standard error is no failure.
fn show_reasoning(text: &str) {
    let mut stderr = io::stderr();
    let (dim, plain) = if cuesta_system::console::shows_colour() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let _ = write!(stderr, "{dim}").and_then(|()| show(io::stderr(), text)).and_then(|()| write!(stderr, "{plain}"));
}

/// A line, joined with the next while it ends in a backslash. `None` at the end of the input.
fn read_message(interactive: bool) -> anyhow::Result<Option<String>> {
    let mut message = String::new();
    loop {
        if interactive {
            show(io::stderr(), if message.is_empty() { "\n> " } else { "  " })?;
        }
        let Some(line) = read_input(|input, bytes| input.read_until(b'\n', bytes))? else {
            return Ok((!message.is_empty()).then_some(message));
        };
        let line = line.trim_end_matches(['\r', '\n']);
        match line.strip_suffix('\\') {
            Some(start) => message.extend([start, "\n"]),
            None => return Ok(Some(message + line)),
        }
    }
}

/// Text from standard input, or `None` at its end.
fn read_input(read: fn(&mut dyn BufRead, &mut Vec<u8>) -> io::Result<usize>) -> anyhow::Result<Option<String>> {
    let mut bytes = Vec::new();
    read(&mut io::stdin().lock().take(BODY_LIMIT as u64 + 1), &mut bytes).context("cannot read standard input")?;
    if bytes.len() > BODY_LIMIT {
        bail!("the text on standard input is over the limit of {} MiB", BODY_LIMIT >> 20);
    }
    let text = String::from_utf8(bytes).context("standard input is not UTF-8 text; save it as UTF-8")?;
    Ok((!text.is_empty()).then(|| text.trim_start_matches('\u{feff}').into()))
}
