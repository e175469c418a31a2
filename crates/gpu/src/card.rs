//! An open card with the kernels loaded.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuesta_driver::{Device, DeviceInfo, Driver, Function, Module, Stream, Vendor};
use cuesta_kernels::{Code, abi};

use crate::command::Launch;
use crate::error::{Error, Result};
use crate::options::DEADLINE;

pub struct Card {
    pub(crate) device: Device,
    /// Where all kernels run.
    pub(crate) stream: Stream,
    kernels: Arc<Kernels>,
}

struct Kernels {
    target: &'static str,
    driver_version: u32,
    overlaps: bool,
    functions: Vec<Function>,
    launched: Vec<AtomicBool>,
    _modules: Vec<Module>,
}

impl Card {
    /// Opens card `ordinal`, or else the discrete one with the most free memory.
    /// `library` replaces the vendor's driver library.
    pub fn open(vendor: Vendor, library: Option<&Path>, ordinal: Option<usize>) -> Result<Card> {
        Card::open_with(vendor, library, ordinal, None)
    }

    /// The same, with the code of one of the build's targets in place of the best.
    pub fn open_with(
        vendor: Vendor,
        library: Option<&Path>,
        ordinal: Option<usize>,
        target: Option<&str>,
    ) -> Result<Card> {
        let driver = Driver::load(vendor, library)?;
        let has_kernels = |card: &DeviceInfo| cuesta_kernels::code_objects(&card.architecture).is_some();
        let card = match ordinal {
            Some(wanted) => {
                let cards = driver.devices()?;
                cards.get(wanted).cloned().ok_or(Error::NoSuchCard { wanted, count: cards.len() })?
            }
            None => driver.default_card(has_kernels)?.ok_or(Error::NoCard)?,
        };
        let code = choose_code(&card, target)?;
        let device = driver.open(card.ordinal)?;
        let modules =
            code.objects.iter().map(|code| device.load_module(code)).collect::<cuesta_driver::Result<Vec<_>>>()?;
        let functions = abi::KERNELS.iter().map(|kernel| modules[kernel.file].function(kernel.name));
        let functions = functions.collect::<cuesta_driver::Result<_>>()?;
        let kernels = Kernels {
            target: code.target,
            driver_version: driver.version()?,
            overlaps: code.awaits_launches(),
            functions,
            launched: abi::KERNELS.iter().map(|_| AtomicBool::new(false)).collect(),
            _modules: modules,
        };
        Ok(Card { stream: device.stream()?, device, kernels: Arc::new(kernels) })
    }

    /// The same context and kernels, with a stream of its own.
    pub fn share(&self) -> Result<Card> {
        Ok(Card { stream: self.device.stream()?, device: self.device.clone(), kernels: self.kernels.clone() })
    }

    /// The target whose code is loaded.
    pub fn target(&self) -> &'static str {
        self.kernels.target
    }

    pub fn driver_version(&self) -> u32 {
        self.kernels.driver_version
    }

    /// After a fault in a kernel, every call fails.
    pub fn is_alive(&self) -> bool {
        self.finish().is_ok() && self.device.memory().is_ok()
    }

    /// Whether the driver gives this much memory at once. It is freed again.
    pub fn grants(&self, bytes: u64) -> Result<bool> {
        match self.device.allocate(bytes as usize) {
            Err(error) if error.is_out_of_memory() => Ok(false),
            allocated => Ok(allocated.map(|_| true)?),
        }
    }

    /// The kernels that were launched or put in a graph since the last call, through any share of the card.
    pub fn take_launched(&self) -> Vec<&'static str> {
        let kernels = abi::KERNELS.iter().zip(&self.kernels.launched);
        kernels.filter(|(_, launched)| launched.swap(false, Relaxed)).map(|(kernel, _)| kernel.name).collect()
    }

    fn function(&self, launch: &Launch) -> Function {
        self.kernels.launched[launch.kernel].store(true, Relaxed);
        self.kernels.functions[launch.kernel]
    }

    pub fn name(&self) -> String {
        let info = self.device.info();
        format!("{} ({})", info.name, info.architecture)
    }

    pub(crate) fn launch(&self, launch: &Launch) -> Result<()> {
        Ok(launch.enqueue(&self.stream, self.function(launch), false)?)
    }

    /// Lets the kernel fetch its weights while the one before it still runs, if the card can.
    pub(crate) fn launch_early(&self, launch: &Launch) -> Result<()> {
        Ok(launch.enqueue(&self.stream, self.function(launch), self.kernels.overlaps)?)
    }

    pub(crate) fn finish(&self) -> Result<()> {
        Ok(self.stream.finish(DEADLINE)?)
    }

    /// The whole card's used memory, other programs' included.
    pub(crate) fn used_bytes(&self) -> Result<u64> {
        let (free, total) = self.device.memory()?;
        Ok(total - free)
    }

    /// Copies host memory to `to`, which the caller has laid out to hold it, and waits.
    pub(crate) fn write(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: `from` is borrowed until the copy has finished.
        unsafe { self.stream.upload(to, from.as_ptr(), from.len())? };
        self.finish()
    }

    /// Fills `to` from the card, after all the work that is queued.
    pub(crate) fn read(&self, to: &mut [u8], from: u64) -> Result<()> {
        // A copy to pageable memory blocks in the driver, where no deadline could end the wait for earlier kernels.
        self.finish()?;
        // SAFETY: `to` is borrowed until the copy has finished.
        unsafe { self.stream.download(to.as_mut_ptr(), from, to.len())? };
        self.finish()
    }
}

fn choose_code(card: &DeviceInfo, target: Option<&str>) -> Result<Code> {
    let (name, architecture) = (card.name.clone(), card.architecture.clone());
    let best = Code::for_card(&architecture, None);
    let Some(wanted) = target.filter(|_| best.is_some()) else {
        return best.ok_or(Error::NoKernels { name, architecture });
    };
    Code::for_card(&architecture, target).ok_or_else(|| {
        let known = cuesta_kernels::targets().iter().copied().chain([cuesta_driver::EMULATED]);
        let usable: Vec<_> = known.filter(|known| Code::for_card(&architecture, Some(known)).is_some()).collect();
        Error::NoSuchTarget { wanted: wanted.into(), usable: usable.join(", "), architecture }
    })
}
