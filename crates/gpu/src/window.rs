//! Runs a step of up to eight rows: one graph, while the host answers its requests for missed experts.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use cuesta_driver::Graph;
use cuesta_kernels::abi;
use cuesta_model::{GraphRest, MAX_WINDOW};
use tracing::warn;

use crate::command::{Command, Launch, launches};
use crate::error::{Error, Result};
use crate::inputs::{Piece, shape_of};
use crate::layout::Layout;
use crate::lower::{Shape, lower};
use crate::machine::Machine;
use crate::options::DEADLINE;
use crate::pinned::Pinned;
use crate::stalls::{MOST_STALLS, Stalls};

/// Each graph holds driver memory on the card, so only this many are kept.
const MOST_GRAPHS: usize = 24;
/// The deepest position that a graph serves is rounded up to a power of two, at least this.
const LEAST_DEPTH: usize = 2048;

struct Prepared {
    commands: Vec<Command>,
    graph: Option<Graph>,
    /// Of the dense weights that it reads.
    weight_bytes: u64,
    last_serial: u32,
}

pub struct Windows {
    prepared: HashMap<Shape, Prepared>,
    /// Every layer's choices in the last window.
    choices: Pinned<u32>,
    /// For each layer, when the card began and ended its experts.
    times: Pinned<[u64; 2]>,
    /// The rows of the trunk's last window.
    rows: usize,
    stalls: Stalls,
}

impl Windows {
    pub fn new(machine: &Machine) -> Result<Windows> {
        let widths = &machine.gpu.layout.widths;
        let choices = Pinned::new(&machine.gpu.card.device, widths.expert_layers * MAX_WINDOW * widths.used)?;
        let times = Pinned::new(&machine.gpu.card.device, widths.expert_layers)?;
        Ok(Windows { prepared: HashMap::new(), choices, times, rows: 0, stalls: Stalls::default() })
    }

    /// Drops the prepared steps, so that the next are made with the present settings.
    pub fn forget(&mut self) {
        self.prepared.clear();
    }

    /// Leaves the logits at the start of `machine.gpu.logits`. `draft_tokens` is as in [`Shape`].
    pub fn run(&mut self, machine: &mut Machine, pieces: &mut [Piece<'_>], draft_tokens: usize) -> Result<()> {
        if machine.may_miss() {
            machine.pool.wake();
        }
        let shape = shape_of(pieces, &machine.gpu.pages);
        let depth = shape.depth.next_power_of_two().max(LEAST_DEPTH).min(machine.gpu.layout.context);
        let shape = Shape { depth, draft_tokens, ..shape };
        machine.take_back()?;
        if draft_tokens == 0 {
            machine.gpu.residence.advance(&mut machine.host)?;
        }
        machine.push_tables()?;
        let mut row = 0;
        for piece in pieces.iter() {
            machine.gpu.inputs.fill(&machine.program, &machine.file, piece, row, shape)?;
            row += piece.rows();
        }
        machine.describe(&[pieces]);
        // A graph cannot wait for an expert to be relayed.
        let may_relay = machine.options.repeatable && !machine.host.are_all_reachable();
        let graphs = machine.options.graphs && !may_relay && !self.stalls.is_resting(Instant::now());
        self.prepare(machine, shape, graphs)?;

        let prepared = &self.prepared[&shape];
        // For each layer, what the host's turn added to the card's time.
        let host_times = match prepared.graph.as_ref().filter(|_| graphs) {
            None => run_in_turns(machine, &prepared.commands, shape)?,
            Some(graph) if run_graph(machine, graph, shape)? => {
                let after = match self.stalls.note(Instant::now()) {
                    Some(_) if machine.options.testing => return Err(Error::HandOff(MOST_STALLS as u32)),
                    Some(length) => {
                        machine.counters.graph_rest = Some(GraphRest::from_now(length, true));
                        format!("using no graphs for {length:?}")
                    }
                    None => "running the step again".into(),
                };
                warn!("the CPU took over {:?} for a layer's experts; {after}", machine.options.patience);
                // A window leaves the state as it was, but for the tokens that it has now replayed.
                pieces.iter_mut().for_each(|piece| piece.replay = 0);
                machine.describe(&[pieces]);
                run_in_turns(machine, &prepared.commands, shape)?
            }
            Some(_) => Vec::new(),
        };
        machine.gpu.residence.send_all(&mut machine.host)?;
        if let Some(profile) = &mut machine.gpu.profile {
            profile.collect(&prepared.commands);
        }
        machine.count_pass(if draft_tokens == 0 { pieces } else { &[] }, prepared.weight_bytes);
        self.count_choices(machine, shape, &host_times);
        self.rows = if draft_tokens == 0 { shape.rows } else { 0 };
        Ok(())
    }

    /// As [`Backend::last_choices`](cuesta_model::Backend::last_choices). A draft overwrites them.
    pub fn last_choices(&self, layout: &Layout) -> Vec<Vec<u32>> {
        let layers = layout.layers.0.iter().zip(self.choices.items().chunks((self.rows * layout.widths.used).max(1)));
        let trunk = layers.filter(|(layer, _)| !layer.draft && self.rows > 0);
        trunk.map(|(layer, own)| own[..self.rows * layer.used].iter().map(|choice| choice & 0xffff).collect()).collect()
    }

    fn prepare(&mut self, machine: &mut Machine, shape: Shape, with_graph: bool) -> Result<()> {
        if !self.prepared.contains_key(&shape) {
            if self.prepared.len() >= MOST_GRAPHS {
                machine.gpu.card.finish()?;
                let oldest = self.prepared.values().map(|prepared| prepared.last_serial).min();
                self.prepared.retain(|_, prepared| Some(prepared.last_serial) != oldest);
            }
            let commands = self.commands(machine, shape);
            let weight_bytes = launches(&commands).map(|launch| launch.weight_bytes).sum();
            self.prepared.insert(shape, Prepared { commands, graph: None, weight_bytes, last_serial: 0 });
        }
        let prepared = self.prepared.get_mut(&shape).expect("it was just made");
        prepared.last_serial = machine.gpu.serial;
        if with_graph && prepared.graph.is_none() {
            match capture(machine, &prepared.commands) {
                Ok(graph) => prepared.graph = Some(graph),
                Err(error) if machine.options.testing => return Err(error),
                Err(error) => {
                    let length = self.stalls.rest(Instant::now());
                    machine.counters.graph_rest = Some(GraphRest::from_now(length, false));
                    warn!(
                        "cannot make a graph ({error}); launching kernels one by one for {length:?}, which is slower"
                    );
                }
            }
            machine.counters.peak_vram_bytes = machine.counters.peak_vram_bytes.max(machine.gpu.card.used_bytes()?);
        }
        Ok(())
    }

    fn commands(&self, machine: &Machine, shape: Shape) -> Vec<Command> {
        let (scratch, widths, logits) =
            (&machine.gpu.layout.window, &machine.gpu.layout.widths, machine.program.logits);
        let mut inputs = machine.gpu.inputs.description_copies(scratch, 1, shape.rows).to_vec();
        let staged = machine.gpu.inputs.staged(&machine.program, scratch);
        inputs.extend(staged.map(|(values, to, row_bytes)| (values.address(0), to, shape.rows * row_bytes)));
        let (width, outputs) =
            if shape.draft_tokens > 0 { (shape.draft_tokens, 1) } else { (logits.width, shape.outputs) };
        let send = abi::LogitsArgs {
            link: Default::default(),
            logits: scratch.buffers[logits.index].values,
            copy: machine.gpu.logits.address(0),
            peaks: machine.gpu.peaks.address(0),
            width: width as u32,
        };
        let results = [
            (scratch.choices, self.choices.address(0), widths.expert_layers * shape.rows * widths.used * 4),
            (scratch.expert_times, self.times.address(0), size_of_val(self.times.items())),
        ];
        let signal = abi::SignalArgs {
            link: Default::default(),
            step: scratch.step,
            finished: machine.gpu.mailbox.addresses().finished,
        };

        let mut commands: Vec<_> = Launch::copies(&inputs).into_iter().map(Command::Launch).collect();
        commands.extend(lower(machine.target(), scratch, shape));
        if outputs > 0 {
            let grid = [width.div_ceil(abi::PEAK_RUN as usize), outputs, 1];
            commands.push(Command::Launch(Launch::new(abi::SEND_LOGITS, grid, send)));
        }
        commands.extend(Launch::copies(&results).into_iter().map(Command::Launch));
        if let Some(profile) = &machine.gpu.profile {
            commands = profile.with_stamps(commands);
        }
        commands.push(Command::Launch(Launch::new(abi::SIGNAL_FINISHED, [1, 1, 1], signal)));
        commands
    }

    fn count_choices(&self, machine: &mut Machine, shape: Shape, host_times: &[Duration]) {
        let (rows, draft) = (shape.rows, shape.draft_tokens > 0);
        let stride = rows * machine.gpu.layout.widths.used;
        let mut places = [0; 3];
        let layers = machine.gpu.layout.layers.0.iter().zip(self.choices.items().chunks(stride.max(1))).enumerate();
        let mut host_times = host_times.iter();
        for (index, (layer, choices)) in layers.filter(|(_, (layer, _))| layer.draft == draft) {
            let (choices, mut distinct) = (&choices[..rows * layer.used], [0; 3]);
            for (at, choice) in choices.iter().enumerate() {
                machine.host.directory.cache.record(layer.first_id as u32 + (choice & 0xffff), 1);
                places[(choice >> 16) as usize] += 1;
                distinct[(choice >> 16) as usize] += usize::from(!choices[..at].contains(choice));
            }
            let [cached, fetched, on_cpu] =
                [abi::PLACE_CACHE, abi::PLACE_FETCHED, abi::PLACE_HOST].map(|place| distinct[place as usize]);
            machine.counters.vram_bytes += (cached * layer.slab.bytes + layer.shared_bytes) as u64;
            machine.counters.link_bytes += (fetched * layer.slab.bytes) as u64;
            machine.counters.ram_bytes += ((fetched + on_cpu) * layer.slab.bytes) as u64;
            let host_time = host_times.next().map_or(0, |time| time.as_nanos() as u64);
            if fetched > 0 {
                let [began, ended] = self.times.items()[index];
                machine.gpu.splitter.observe_bus(index, fetched, ended.saturating_sub(began + host_time));
            }
        }
        if draft {
            return;
        }
        machine.host.directory.cache.advance(rows);
        machine.counters.experts_cached += places[abi::PLACE_CACHE as usize];
        machine.counters.experts_fetched += places[abi::PLACE_FETCHED as usize];
        machine.counters.experts_on_cpu += places[abi::PLACE_HOST as usize];
    }
}

fn capture(machine: &Machine, commands: &[Command]) -> Result<Graph> {
    machine.gpu.card.stream.begin_capture()?;
    // Kernels read the step's description before they wait, so none starts during a copy.
    let mut after_copy = true;
    let launched = commands.iter().try_for_each(|command| {
        let Command::Launch(launch) = command else { return Ok(()) };
        let early = !std::mem::replace(&mut after_copy, launch.kernel == abi::COPY_SEGMENTS.index);
        if early && machine.options.overlap {
            machine.gpu.card.launch_early(launch)
        } else {
            machine.gpu.card.launch(launch)
        }
    });
    let graph = machine.gpu.card.stream.end_capture();
    launched.and(graph.map_err(Error::from))
}

/// Says whether the card gave up waiting for the host, which makes the results worthless.
fn run_graph(machine: &mut Machine, graph: &Graph, shape: Shape) -> Result<bool> {
    // Asking the driver would delay the next answer, so it is asked only when the step is overdue.
    const OVERDUE: Duration = Duration::from_millis(20);
    machine.gpu.mailbox.clear_hints();
    machine.gpu.card.stream.launch_graph(graph)?;
    let start = Instant::now();
    for turn in 1u64.. {
        // The card has the most work of its own just after the launch and after each answer.
        if machine.serve(shape.rows) || turn == 1 {
            machine.gpu.residence.send_batch(&mut machine.host)?;
        }
        if let Some(timed_out) = machine.gpu.mailbox.finished(machine.gpu.serial) {
            machine.gpu.mailbox.discard_request();
            return Ok(timed_out);
        }
        machine.gpu.mailbox.follow_hints(&machine.host, &mut machine.pool, shape.rows);
        if !machine.pool.keep_reading() {
            std::hint::spin_loop();
        }
        if turn % 256 == 0 && start.elapsed() > OVERDUE {
            machine.gpu.card.stream.is_idle()?;
            if start.elapsed() > DEADLINE {
                break;
            }
            std::thread::yield_now();
        }
    }
    Err(Error::Hung(DEADLINE.as_secs()))
}

/// The plain twin of a graph: the host waits for the card, and never the card for the host. Returns the time of each
/// of the host's turns.
fn run_in_turns(machine: &mut Machine, commands: &[Command], shape: Shape) -> Result<Vec<Duration>> {
    let mut turns = Vec::new();
    for (index, command) in commands.iter().enumerate() {
        match command {
            Command::Launch(launch) => machine.gpu.card.launch(launch)?,
            &Command::AwaitHost { routing_launches } => {
                machine.gpu.card.finish()?;
                let began = Instant::now();
                if machine.relay(shape.rows)? {
                    let mut again = launches(&commands[index - routing_launches..index]);
                    again.try_for_each(|launch| machine.gpu.card.launch(launch))?;
                } else {
                    machine.serve(shape.rows);
                }
                turns.push(began.elapsed());
            }
            Command::PromptExperts(_) | Command::SendInput(_) | Command::EndLayer => unreachable!("of a prompt"),
        }
    }
    machine.gpu.card.finish().map(|()| turns)
}
