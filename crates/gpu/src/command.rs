//! A step as a list of commands: kernel launches, and the points where the host has work to do.

use cuesta_driver::{Function, LaunchSize, Stream};
use cuesta_kernels::Kernel;
use cuesta_kernels::abi::{self, CopyArgs, Link, Segment};

use crate::lower::PromptExperts;

type Enqueue = dyn Fn(&Stream, Function, LaunchSize, Link, bool) -> cuesta_driver::Result<()> + Send;

pub trait Arguments: AsMut<Link> + Copy + Send + 'static {}
impl<A: AsMut<Link> + Copy + Send + 'static> Arguments for A {}

pub struct Launch {
    pub kernel: usize,
    /// The part of the profile that it counts towards.
    pub label: &'static str,
    /// Weights that it reads, where that is fixed.
    pub weight_bytes: u64,
    pub link: Link,
    size: LaunchSize,
    enqueue: Box<Enqueue>,
}

pub enum Command {
    Launch(Launch),
    /// In a window: the next kernel needs the host's experts of this layer. The launches just before chose them, and ran
    /// the others.
    AwaitHost {
        routing_launches: usize,
    },
    /// In a prompt: the choices are made, and the host must list and launch the layer's jobs.
    PromptExperts(Box<PromptExperts>),
    /// In a prompt: the next kernel reads this one of the program's inputs, which the host must send.
    SendInput(usize),
    /// In a prompt of several micro-batches: the residual is parked, and the next one takes its turn.
    EndLayer,
}

pub fn launches(commands: &[Command]) -> impl Iterator<Item = &Launch> {
    commands.iter().filter_map(|command| if let Command::Launch(launch) = command { Some(launch) } else { None })
}

impl Launch {
    /// Every address in `args` must come from the backend's layout, sized for `grid`; the backend owns that memory
    /// for longer than its commands.
    pub fn new<A: Arguments>(kernel: Kernel<A>, grid: [usize; 3], args: A) -> Launch {
        let size = LaunchSize { grid: grid.map(|blocks| blocks as u32), threads: kernel.threads, shared_bytes: 0 };
        let enqueue = move |stream: &Stream, function, size, link, early| {
            let mut args = args;
            *args.as_mut() = link;
            let launch = if early { Stream::launch_early } else { Stream::launch };
            // SAFETY: `Kernel<A>` ties the argument's type to the kernel's source, the addresses are as stated above,
            // and the card starts a kernel early only if its code waits.
            unsafe { launch(stream, function, size, &args) }
        };
        let (link, enqueue) = (Link::default(), Box::new(enqueue));
        Launch { kernel: kernel.index, label: kernel.name, weight_bytes: 0, link, size, enqueue }
    }

    pub fn with_shared(mut self, bytes: u32) -> Launch {
        self.size.shared_bytes = bytes;
        self
    }

    pub fn labelled(self, label: &'static str, weight_bytes: usize) -> Launch {
        Launch { label, weight_bytes: weight_bytes as u64, ..self }
    }

    pub fn enqueue(&self, stream: &Stream, function: Function, early: bool) -> cuesta_driver::Result<()> {
        (self.enqueue)(stream, function, self.size, self.link, early)
    }

    /// Launches that copy each `(from, to, bytes)`, rounded up to 16 bytes.
    pub fn copies(parts: &[(u64, u64, usize)]) -> Vec<Launch> {
        let launch = |parts: &[(u64, u64, usize)]| {
            let mut args = CopyArgs::default();
            for (segment, &(from, to, bytes)) in args.segments.iter_mut().zip(parts) {
                *segment = Segment { from, to, words: bytes.div_ceil(4) as u32 };
            }
            let longest = parts.iter().map(|part| part.2).max().unwrap_or(0);
            Launch::new(abi::COPY_SEGMENTS, [longest.div_ceil(4096).clamp(1, 1024), parts.len(), 1], args)
        };
        parts.chunks(abi::MAX_SEGMENTS as usize).map(launch).collect()
    }
}
