#include "scheduler.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 128 << 10;
constexpr unsigned UNDEFINED_BITS = ~0u;

// The scheduler whose kernel this thread is in. The model is one that a signal handler can read without allocating.
[[gnu::tls_model("initial-exec")]] thread_local Scheduler *running;
struct sigaction previous_actions[NSIG];

unsigned lowest(unsigned lanes) { return __builtin_ctz(lanes); }

std::string to_text(Site site) { return std::string(site.file) + ":" + std::to_string(site.line); }

std::string to_text(const Block &block) {
    const auto [x, y, z] = block.index;
    return "block " + std::to_string(x) + "," + std::to_string(y) + "," + std::to_string(z);
}

}  // namespace

unsigned long long clock_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Scheduler::Scheduler() : lanes(MAX_THREADS), signal_stack(STACK_BYTES), sized_shared(MAX_SHARED_BYTES) {
    static std::once_flag installed;
    std::call_once(installed, [] {
        struct sigaction action = {};
        action.sa_sigaction = on_signal;
        action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
        for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigaction(number, &action, &previous_actions[number]);
    });
    stack_t stack = {};
    stack.ss_sp = signal_stack.data();
    stack.ss_size = STACK_BYTES;
    sigaltstack(&stack, nullptr);
    for (unsigned id = 0; id < MAX_THREADS; id++) lanes[id].id = id, lanes[id].block = &block;
}

Scheduler::~Scheduler() {
    stack_t stack = {};
    stack.ss_flags = SS_DISABLE;
    sigaltstack(&stack, nullptr);
}

void Scheduler::run(const Function &function, std::array<unsigned, 3> grid, unsigned shared_bytes,
                    const void *arguments) {
    while (stacks.size() < function.kernel->threads) stacks.push_back(std::make_unique<GuardedMemory>(STACK_BYTES));
    function.file->poison_shared();
    // It ends at the guard page.
    auto *shared = reinterpret_cast<unsigned char *>(sized_shared.data()) + MAX_SHARED_BYTES - shared_bytes;
    block = {arguments, {}, grid[0], shared, clock_ns, fail};
    launches++;

    if (sigsetjmp(abandon, 0)) throw Error{fault.code, describe_fault(function)};
    running = this;
    const size_t blocks = (size_t)grid[0] * grid[1] * grid[2];
    // Scrambled, so that a kernel's order does not follow from its place in a repeated sequence of launches.
    const unsigned order = launches * 0x9e3779b9u >> 29;
    for (size_t turn = 0; turn < blocks; turn++) {
        const size_t index = order & 4 ? blocks - 1 - turn : turn;
        block.index[0] = index % grid[0];
        block.index[1] = index / grid[0] % grid[1];
        block.index[2] = index / grid[0] / grid[1];
        waves_backward = (order + turn) & 1;
        lanes_backward = (order + turn) & 2;
        memset(shared, 0xff, shared_bytes);
        run_block(*function.kernel);
    }
    running = nullptr;
}

void Scheduler::run_block(const Kernel &kernel) {
    // Stacks end at different offsets, or their tops would all compete for one set of the cache.
    for (unsigned id = 0; id < kernel.threads; id++)
        prepare_fibre(&lanes[id], stacks[id]->data(), STACK_BYTES - id % WAVE * 128, kernel.entry);
    Wave waves[MAX_THREADS / WAVE];
    const unsigned count = (kernel.threads + WAVE - 1) / WAVE;
    for (unsigned i = 0; i < count; i++) {
        const unsigned all = ~0u >> (WAVE - std::min(WAVE, kernel.threads - i * WAVE));
        waves[i] = {&lanes[i * WAVE], all, all, 0};
    }

    for (;;) {
        bool waits_for_host = false;
        for (unsigned i = 0; i < count; i++) waits_for_host |= advance(waves[waves_backward ? count - 1 - i : i]);
        if (waits_for_host) {
            std::this_thread::sleep_for(std::chrono::microseconds(20));
            continue;
        }
        const Lane *at_barrier = nullptr;
        for (unsigned i = 0; i < count; i++) {
            if (!waves[i].live) continue;
            const Lane &lane = waves[i].lanes[lowest(waves[i].live)];
            if (at_barrier) require_same_site(*at_barrier, lane);
            at_barrier = &lane;
            waves[i].runnable = waves[i].live;
        }
        if (!at_barrier) return;
    }
}

bool Scheduler::advance(Wave &wave) {
    while (wave.runnable) {
        take_turns(wave);
        unsigned paused = 0;
        const Lane *first = nullptr, *stray = nullptr;
        for (unsigned rest = wave.live; rest; rest &= rest - 1) {
            const Lane &lane = wave.lanes[lowest(rest)];
            if (lane.stop == Stop::Exit) wave.live ^= rest & -rest;
            else if (lane.stop == Stop::Pause) paused |= rest & -rest;
            else if (!first) first = &lane;
            else if (lane.stop != first->stop || lane.site.line != first->site.line) stray = &lane;
        }
        if (stray) require_same_site(*first, *stray);
        if (paused || !first || first->stop == Stop::Barrier) {
            wave.runnable = paused;
            return paused;
        }
        exchange(wave, first->stop);
        wave.runnable = wave.live;
    }
    return false;
}

// Each lane switches straight to the next, and the last one back to here.
void Scheduler::take_turns(Wave &wave) {
    const unsigned last = 31 - __builtin_clz(wave.runnable);
    if (wave.linked != wave.runnable) {
        Fibre *next = &own_fibre;
        for (unsigned turn = 0; turn < WAVE; turn++) {
            const unsigned i = lanes_backward ? turn : WAVE - 1 - turn;
            if (wave.runnable >> i & 1) wave.lanes[i].next = next, next = &wave.lanes[i];
        }
        wave.linked = wave.runnable;
    }
    switch_fibre(&own_fibre, &wave.lanes[lanes_backward ? last : lowest(wave.runnable)]);
}

void Scheduler::exchange(const Wave &wave, Stop stop) {
    if (stop == Stop::Shuffle || stop == Stop::ShuffleXor) {
        const unsigned own_bits = stop == Stop::ShuffleXor ? ~0u : 0;
        for (unsigned i = 0; i < WAVE; i++) {
            const unsigned source = (wave.lanes[i].operand ^ (i & own_bits)) % WAVE;
            wave.lanes[i].result = wave.live >> source & 1 ? wave.lanes[source].value : UNDEFINED_BITS;
        }
        return;
    }
    unsigned result = 0;
    for (unsigned rest = wave.live; rest; rest &= rest - 1) {
        const unsigned i = lowest(rest), value = wave.lanes[i].value;
        result = stop == Stop::Ballot ? result | value << i : std::max(result, value);
    }
    for (unsigned i = 0; i < WAVE; i++) wave.lanes[i].result = result;
}

void Scheduler::require_same_site(const Lane &one, const Lane &other) {
    if (one.stop == other.stop && one.site.line == other.site.line) return;
    const auto waits = [](const Lane &lane) {
        return "thread " + std::to_string(lane.id) + " waits at " + to_text(lane.site);
    };
    running = nullptr;
    throw Error{LAUNCH_FAILED, "divergence in " + to_text(block) + ": " + waits(one) + ", " + waits(other)};
}

void Scheduler::fail(int code, const char *what, Site site) {
    Scheduler &self = *running;
    running = nullptr;
    self.fault.code = code;
    self.fault.what = what;
    self.fault.site = site;
    siglongjmp(self.abandon, 1);
}

void Scheduler::on_signal(int number, siginfo_t *details, void *context) {
    if (running) {
        running->fault.address = details->si_addr;
        if (number == SIGFPE) fail(LAUNCH_FAILED, "division by zero", {nullptr, 0});
        if (number == SIGILL) fail(LAUNCH_FAILED, "trap", {nullptr, 0});
        fail(ILLEGAL_ADDRESS, "illegal address", {nullptr, 0});
    }
    // Not a kernel's fault. After a return, the instruction faults again under the earlier action.
    const struct sigaction &previous = previous_actions[number];
    if (previous.sa_flags & SA_SIGINFO) previous.sa_sigaction(number, details, context);
    else sigaction(number, &previous, nullptr);
}

std::string Scheduler::describe_fault(const Function &function) const {
    char address[32];
    snprintf(address, sizeof address, "%p", fault.address);
    const Lane *lane = *function.file->module->current();
    const bool known = lane >= lanes.data() && lane < lanes.data() + MAX_THREADS;
    return fault.what + (" at " + (fault.site.file ? to_text(fault.site) : address)) + " in " + to_text(block) +
           ", thread " + (known ? std::to_string(lane->id) : "unknown");
}

}  // namespace emulator
