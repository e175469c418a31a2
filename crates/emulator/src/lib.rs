//! A GPU emulated on the host, behind the driver's entry points.
//!
//! For tests, on Linux. Name this crate as a dev-dependency and load [`library_path`] in place of NVIDIA's driver: give
//! it to `Driver::load`, or put it in `CUESTA_DRIVER_LIBRARY` for a child process. The code is C++, in `cpp/`, and runs
//! the same kernel sources as a GPU. `docs/dev/building.md` lists the faults that it catches.

use std::path::Path;

use cuesta_driver::{Driver, Vendor};

/// The emulator's library, built from the current kernel sources.
pub fn library_path() -> &'static Path {
    Path::new(concat!(env!("OUT_DIR"), "/libcuesta_emulator.so"))
}

/// The same with HIP's entry points, under the name of its runtime. Its GPU 0 is too old to have kernels.
pub fn hip_library_path() -> &'static Path {
    Path::new(concat!(env!("OUT_DIR"), "/libamdhip64.so.7"))
}

/// The HIP library's GPU with memory of its own, and the one that shares the RAM.
pub const HIP_DISCRETE: usize = 1;
pub const HIP_INTEGRATED: usize = 2;

/// Limits the host memory that each context which this thread opens from now on may allocate or register, through
/// either library. For this thread it replaces `CUESTA_EMULATOR_PIN_MIB`, and `usize::MAX` is no limit.
pub fn limit_pinning(bytes: usize) {
    // SAFETY: both entry points take a size.
    unsafe {
        call(library_path(), "cuEmulatorLimitPinning", bytes);
        call(hip_library_path(), "hipEmulatorLimitPinning", bytes);
    }
}

/// Limits each allocation on the GPU, for the HIP contexts that this thread opens from now on.
pub fn limit_allocations(bytes: usize) {
    // SAFETY: the entry point takes a size.
    unsafe { call(hip_library_path(), "hipEmulatorLimitAllocations", bytes) }
}

/// Whether tests are to use the machine's own GPU, and not the emulator.
pub fn is_replaced_by_card() -> bool {
    std::env::var_os("CUESTA_TEST_CARD").is_some()
}

/// The vendor, library and number of the GPU for a test: the emulator's through CUDA, or its HIP GPU `hip`.
///
/// `CUESTA_TEST_CARD` takes the machine's own instead: AMD's if it is `hip`, or if NVIDIA's driver does not start.
/// `CUESTA_TEST_WINDOWS` takes every test through HIP, with the habits of Windows that `cpp/habits.h` lists.
pub fn for_test(mut hip: Option<usize>) -> (Vendor, Option<&'static Path>, Option<usize>) {
    if let Some(card) = std::env::var_os("CUESTA_TEST_CARD") {
        let is_nvidia = card != "hip" && Driver::load(Vendor::Nvidia, None).is_ok();
        return (if is_nvidia { Vendor::Nvidia } else { Vendor::Amd }, None, None);
    }
    if std::env::var_os("CUESTA_TEST_WINDOWS").is_some() {
        hip = hip.or(Some(HIP_DISCRETE));
        // SAFETY: the entry point takes a C string, which it copies.
        unsafe { call(hip_library_path(), "hipEmulatorSetHabits", c"windows".as_ptr()) }
    }
    match hip {
        Some(_) => (Vendor::Amd, Some(hip_library_path()), hip),
        None => (Vendor::Nvidia, Some(library_path()), None),
    }
}

/// # Safety
/// The entry point must take just this argument.
unsafe fn call<A>(path: &Path, name: &str, argument: A) {
    // SAFETY: the library is our own, and the signature is the caller's promise.
    unsafe {
        let library = libloading::Library::new(path).expect("the emulator was built with this crate");
        library.get::<unsafe extern "C" fn(A) -> i32>(name).expect("the emulator has this entry point")(argument);
        // Unloading the library would lose the setting.
        std::mem::forget(library);
    }
}
