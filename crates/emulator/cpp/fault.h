// Failures on demand, for testing what the engine does about them.
#pragma once

namespace emulator {

// Follows the order in the file that CUESTA_EMULATOR_FAULT names, which is read at each call, so that a test can give
// one at any time. It is "CALL KIND SKIP once|always": after SKIP calls of CALL since the order was first seen by this
// process, the next one has the fault, and with "once" the file is then removed. KIND is one of:
//
//   a number  the call returns that code
//   lose      it and every later call return LAUNCH_FAILED
//   hang      it never returns
//   crash     the process aborts
//
// The order "record" instead has the name of each call appended to the file.
void inject_fault(const char *call);

}  // namespace emulator
