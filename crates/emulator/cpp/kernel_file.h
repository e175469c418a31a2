// The compiled kernel files, which lie in `modules/` beside this library.
#pragma once

#include <cstddef>
#include <string>

#include "lane.h"

namespace emulator {

struct KernelFile {
    void *library;
    const Module *module;
    size_t thread_local_bytes;

    // Fills this thread's shared memory with NaN.
    void poison_shared() const;
};

struct Function {
    const KernelFile *file;
    const Kernel *kernel;
};

// Call before any stream starts: glibc slows every thread-local access of a thread that is older than a library.
void load_kernel_files();
const KernelFile &find_kernel_file(const std::string &name);
const Function &find_function(const KernelFile &file, const std::string &name);

}  // namespace emulator
