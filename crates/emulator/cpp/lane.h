// What a compiled kernel file and the scheduler share. Kernels see this, so it brings in no standard header.
#pragma once

#include "fibre.h"

namespace emulator {

// Why a lane gave up its turn.
enum class Stop : unsigned { Shuffle, ShuffleXor, Ballot, WaveMax, WaveBarrier, Barrier, Pause, Exit };

// A place in a kernel's source. As a default argument, it is the caller's.
struct Site {
    const char *file;
    unsigned line;

    constexpr Site(const char *file = __builtin_FILE(), unsigned line = __builtin_LINE()) : file(file), line(line) {}
};

struct Block {
    const void *arguments;
    unsigned index[3];
    unsigned grid_x;
    unsigned char *sized_shared;
    unsigned long long (*clock_ns)();
    // Ends the launch with an error, and does not return.
    void (*fail)(int code, const char *what, Site site);
};

// One thread of a block.
struct Lane : Fibre {
    // Whose turn comes after this lane's: another lane of its wave, or the scheduler.
    Fibre *next;
    const Block *block;
    unsigned id;
    Stop stop;
    unsigned value, operand, result;
    Site site;
};

struct Kernel {
    const char *name;
    unsigned threads;
    unsigned argument_bytes;
    void (*entry)(Fibre *, Fibre *);
    const Kernel *next;
};

// What each kernel file exports as `cuesta_module`.
struct Module {
    const Kernel *kernels;
    // The lane that runs on this thread. It shares the file's thread-local storage with the shared memory.
    Lane **(*current)();
};

constexpr int ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719;

}  // namespace emulator
