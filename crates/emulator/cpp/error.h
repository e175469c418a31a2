// The driver's error codes, and the exception that carries one to an entry point.
#pragma once

#include <string>

#include "lane.h"

namespace emulator {

constexpr int SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
              INVALID_CONTEXT = 201, INVALID_HANDLE = 400, ILLEGAL_STATE = 401, NOT_FOUND = 500, NOT_READY = 600,
              HOST_MEMORY_ALREADY_REGISTERED = 712, HOST_MEMORY_NOT_REGISTERED = 713, STREAM_CAPTURE_UNSUPPORTED = 900,
              STREAM_CAPTURE_UNJOINED = 904, STREAM_CAPTURE_ISOLATION = 905, CAPTURED_EVENT = 907;

struct Error {
    int code;
    // Printed, as a code alone says little. Empty for failures that a correct caller meets.
    std::string reason;
};

inline void require(bool condition, int code, const char *reason) {
    if (!condition) throw Error{code, reason};
}

}  // namespace emulator
