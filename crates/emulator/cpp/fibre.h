// Fibres: stacks that take turns on one host thread.
#pragma once

#if defined(__x86_64__) && !defined(CUESTA_PORTABLE_FIBRES)

namespace emulator {

struct Fibre {
    void *stack, *frame, *resume;
};

// Runs `to` until another fibre switches back, and returns `from`. Declaring every register lost has the compiler
// save just the live ones. The operands sit where a function takes its arguments, which is how a fibre starts.
[[gnu::always_inline]] inline Fibre *switch_fibre(Fibre *from, Fibre *to) {
    asm volatile(
        "leaq 1f(%%rip), %%rax\n"
        "movq %%rsp, (%0)\n"
        "movq %%rbp, 8(%0)\n"
        "movq %%rax, 16(%0)\n"
        "movq (%1), %%rsp\n"
        "movq 8(%1), %%rbp\n"
        // Lanes mostly stop at the same place, and a branch is cheaper than an indirect jump.
        "cmpq 16(%1), %%rax\n"
        "je 1f\n"
        "jmp *16(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
          "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
          "cc", "memory");
    return to;
}

// `entry` gets the fibre as its second argument, and must not return. `stack + bytes` must be a multiple of 16.
inline void prepare_fibre(Fibre *fibre, char *stack, unsigned long bytes, void (*entry)(Fibre *, Fibre *)) {
    *fibre = {stack + bytes - sizeof(void *), nullptr, (void *)entry};
}

}  // namespace emulator

#else

#include <ucontext.h>

namespace emulator {

// Far slower: each switch is a system call.
struct Fibre {
    ucontext_t context;
    void (*entry)(Fibre *, Fibre *);
};

inline Fibre *switch_fibre(Fibre *from, Fibre *to) {
    swapcontext(&from->context, &to->context);
    return from;
}

inline void prepare_fibre(Fibre *fibre, char *stack, unsigned long bytes, void (*entry)(Fibre *, Fibre *)) {
    getcontext(&fibre->context);
    fibre->context.uc_stack.ss_sp = stack;
    fibre->context.uc_stack.ss_size = bytes;
    fibre->entry = entry;
    // `makecontext` passes only ints.
    void (*start)(unsigned, unsigned) = [](unsigned high, unsigned low) {
        Fibre *self = (Fibre *)((unsigned long long)high << 32 | low);
        self->entry(nullptr, self);
    };
    const auto address = (unsigned long long)fibre;
    makecontext(&fibre->context, (void (*)())start, 2, (unsigned)(address >> 32), (unsigned)address);
}

}  // namespace emulator

#endif
