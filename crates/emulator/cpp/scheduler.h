// Runs a kernel on the calling thread, a block at a time, with a fibre for each of its threads.
#pragma once

#include <setjmp.h>
#include <signal.h>

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "error.h"
#include "kernel_file.h"
#include "memory.h"

namespace emulator {

unsigned long long clock_ns();

// Races show because nothing runs in step: each wave goes as far as it can before the next starts, and the order of
// blocks, waves and lanes alternates. Belongs to the thread that made it.
class Scheduler {
public:
    Scheduler();
    ~Scheduler();

    // Throws the kernel's fault, with its place.
    void run(const Function &function, std::array<unsigned, 3> grid, unsigned shared_bytes, const void *arguments);

    static constexpr unsigned MAX_SHARED_BYTES = 48 << 10;

private:
    static constexpr unsigned WAVE = 32, MAX_THREADS = 1024;

    // Sets of lanes, a bit each.
    struct Wave {
        Lane *lanes;
        unsigned live, runnable, linked;
    };

    void run_block(const Kernel &kernel);
    // Returns whether the wave waits for the host. If not, it has ended or stands at a barrier.
    bool advance(Wave &wave);
    void take_turns(Wave &wave);
    static void exchange(const Wave &wave, Stop stop);
    void require_same_site(const Lane &one, const Lane &other);

    [[noreturn]] static void fail(int code, const char *what, Site site);
    static void on_signal(int number, siginfo_t *details, void *context);
    std::string describe_fault(const Function &function) const;

    Fibre own_fibre;
    Block block;
    std::vector<Lane> lanes;
    std::vector<std::unique_ptr<GuardedMemory>> stacks;
    GuardedMemory signal_stack, sized_shared;
    unsigned launches = 0;
    bool lanes_backward = false, waves_backward = false;

    sigjmp_buf abandon;
    // Plain data, as a signal handler fills it.
    struct {
        int code;
        const char *what;
        Site site;
        const void *address;
    } fault;
};

}  // namespace emulator
