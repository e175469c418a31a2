#include "fault.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>

#include "error.h"

namespace emulator {

void inject_fault(const char *call) {
    static const char *const path = getenv("CUESTA_EMULATOR_FAULT");
    if (!path) return;
    static std::mutex mutex;
    static bool lost;
    static long seen;
    std::unique_lock<std::mutex> lock(mutex);
    require(!lost, LAUNCH_FAILED, "");

    std::string target, kind, times;
    long skip = 0;
    std::ifstream(path) >> target >> kind >> skip >> times;
    if (target == "record") std::ofstream(path, std::ios::app) << '\n' << call;
    if (target != call || times.empty() || seen++ < skip) return;
    if (times == "once") {
        unlink(path);
        seen = 0;
    }
    fprintf(stderr, "emulator: %s: injecting %s\n", call, kind.c_str());
    lost = kind == "lose";
    lock.unlock();
    while (kind == "hang") pause();
    if (kind == "crash") {
        prctl(PR_SET_DUMPABLE, 0);
        abort();
    }
    throw Error{kind == "lose" ? LAUNCH_FAILED : atoi(kind.c_str()), ""};
}

}  // namespace emulator
