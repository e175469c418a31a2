// Refuses to pin more than PIN_LIMIT_MIB in all, with the error that Windows gives. It needs no CUDA headers.
#include "shim.h"

#include <pthread.h>

// The same in both APIs.
enum { SUCCESS = 0, OUT_OF_MEMORY = 2 };

struct range {
    void *start;
    size_t bytes;
    struct range *next;
};

// Held across each call, so that two threads cannot both take the last of the limit.
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct range *ranges;
static size_t pinned_bytes;

// Takes the lock, and says whether there is room. `finish_pin` must follow.
static int begin_pin(size_t bytes) {
    static int reported;
    pthread_mutex_lock(&lock);
    if (bytes <= ((size_t)PIN_LIMIT_MIB << 20) - pinned_bytes) return 1;
    if (!reported) fprintf(stderr, "shim: refused to pin %zu MiB on top of %zu\n", bytes >> 20, pinned_bytes >> 20);
    reported = 1;
    return 0;
}

static int finish_pin(int status, void **start, size_t bytes) {
    if (status == SUCCESS) {
        struct range *range = malloc(sizeof *range);
        if (!range) abort();
        *range = (struct range){*start, bytes, ranges};
        ranges = range;
        pinned_bytes += bytes;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

static int unpin(int (*release)(void *), void *start) {
    pthread_mutex_lock(&lock);
    int status = release(start);
    struct range **link = &ranges;
    while (*link && (*link)->start != start) link = &(*link)->next;
    if (status == SUCCESS && *link) {
        struct range *range = *link;
        *link = range->next;
        pinned_bytes -= range->bytes;
        free(range);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

#ifdef DRIVER
#define HOST_ALLOC cuMemHostAlloc
#define HOST_FREE cuMemFreeHost
#define HOST_REGISTER cuMemHostRegister_v2
#define HOST_UNREGISTER cuMemHostUnregister
#else
#define HOST_ALLOC cudaHostAlloc
#define HOST_FREE cudaFreeHost
#define HOST_REGISTER cudaHostRegister
#define HOST_UNREGISTER cudaHostUnregister

int cudaMallocHost(void **start, size_t bytes) {
    return finish_pin(begin_pin(bytes) ? WRAPPED(cudaMallocHost)(start, bytes) : OUT_OF_MEMORY, start, bytes);
}
#endif

int HOST_ALLOC(void **start, size_t bytes, unsigned flags) {
    return finish_pin(begin_pin(bytes) ? WRAPPED(HOST_ALLOC)(start, bytes, flags) : OUT_OF_MEMORY, start, bytes);
}

int HOST_REGISTER(void *start, size_t bytes, unsigned flags) {
    return finish_pin(begin_pin(bytes) ? WRAPPED(HOST_REGISTER)(start, bytes, flags) : OUT_OF_MEMORY, &start, bytes);
}

int HOST_FREE(void *start) { return unpin(WRAPPED(HOST_FREE), start); }

int HOST_UNREGISTER(void *start) { return unpin(WRAPPED(HOST_UNREGISTER), start); }
