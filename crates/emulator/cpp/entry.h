// What every entry point goes through, and so the one place to inject a failure.
#pragma once

#include <cstdio>

#include "fault.h"
#include "stream.h"

#define ENTRY extern "C" [[gnu::visibility("default")]] int

namespace emulator {

inline thread_local Context *current_context;

// Turns an `Error` into the code that the call returns.
template <typename Body> int guarded(const char *call, Body body) {
    try {
        inject_fault(call);
        body();
        return SUCCESS;
    } catch (const Error &error) {
        if (!error.reason.empty()) fprintf(stderr, "emulator: %s: %s\n", call, error.reason.c_str());
        return error.code;
    }
}

// Runs `body(context, lock)` in the current context, even one that has faulted. For calls that free something.
template <typename Body> int in_any_context(const char *call, Body body) {
    return guarded(call, [&] {
        require(current_context, INVALID_CONTEXT, "no context is current");
        Lock lock(current_context->mutex);
        body(*current_context, lock);
    });
}

template <typename Body> int in_context(const char *call, Body body) {
    return in_any_context(call, [&](Context &context, Lock &lock) {
        require(!context.fault, context.fault, "");
        body(context, lock);
    });
}

template <typename Object> Object &owned(const Context &context, Object *object) {
    require(object && object->context == &context, INVALID_HANDLE, "the handle is not of the current context");
    return *object;
}

}  // namespace emulator
