//! An open card with the kernels loaded.

use std::path::Path;

use cuesta_driver::{Device, DeviceInfo, Driver, Function, Module, Stream, Vendor};
use cuesta_kernels::abi;

use crate::command::Launch;
use crate::error::{Error, Result};
use crate::options::DEADLINE;

pub struct Card {
    pub(crate) device: Device,
    /// Where all kernels run.
    pub(crate) stream: Stream,
    overlaps: bool,
    functions: Vec<Function>,
    _modules: Vec<Module>,
}

impl Card {
    /// Opens card `ordinal`, or else the discrete one with the most free memory.
    /// `library` replaces the vendor's driver library.
    pub fn open(vendor: Vendor, library: Option<&Path>, ordinal: Option<usize>) -> Result<Card> {
        let driver = Driver::load(vendor, library)?;
        let has_kernels = |card: &DeviceInfo| cuesta_kernels::code_objects(&card.architecture).is_some();
        let card = match ordinal {
            Some(wanted) => {
                let cards = driver.devices()?;
                cards.get(wanted).cloned().ok_or(Error::NoSuchCard { wanted, count: cards.len() })?
            }
            None => driver.default_card(has_kernels)?.ok_or(Error::NoCard)?,
        };
        let code = cuesta_kernels::code_objects(&card.architecture)
            .ok_or_else(|| Error::NoKernels { name: card.name.clone(), architecture: card.architecture.clone() })?;
        let device = driver.open(card.ordinal)?;
        let modules = code.iter().map(|code| device.load_module(code)).collect::<cuesta_driver::Result<Vec<_>>>()?;
        let functions = abi::KERNELS.iter().map(|kernel| modules[kernel.file].function(kernel.name));
        let functions = functions.collect::<cuesta_driver::Result<_>>()?;
        let overlaps = cuesta_kernels::awaits_launches(&card.architecture);
        Ok(Card { stream: device.stream()?, device, overlaps, functions, _modules: modules })
    }

    pub fn name(&self) -> String {
        let info = self.device.info();
        format!("{} ({})", info.name, info.architecture)
    }

    pub(crate) fn launch(&self, launch: &Launch) -> Result<()> {
        Ok(launch.enqueue(&self.stream, self.functions[launch.kernel], false)?)
    }

    /// Lets the kernel fetch its weights while the one before it still runs, if the card can.
    pub(crate) fn launch_early(&self, launch: &Launch) -> Result<()> {
        Ok(launch.enqueue(&self.stream, self.functions[launch.kernel], self.overlaps)?)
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
