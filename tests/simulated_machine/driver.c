/* A stand-in for libcuda.so.1 and libnvidia-ml.so.1. It answers from SIM_* variables, which __init__.py sets.
 * The signatures and layouts are those of cuda.h and nvml.h. A code of -1 crashes, and -2 hangs. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

static const char *text(const char *name, long index) {
    char key[64];
    snprintf(key, sizeof key, "SIM_%s_%ld", name, index);
    return getenv(key) ? getenv(key) : "";
}
static long long number(const char *name, long index) { return atoll(text(name, index)); }
static int outcome(const char *name) {
    int code = number(name, 0);
    if (code == -1) raise(SIGSEGV);
    while (code == -2) pause();
    return code;
}

/* A CUDA device is the card's place in NVML's list. */
int cuInit(unsigned flags) { return outcome("cu_init"); }
int cuDriverGetVersion(int *version) { *version = number("cuda_version", 0); return 0; }
int cuDeviceGetCount(int *count) { *count = number("offered_count", 0); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = number("offered", ordinal); return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "%s", text("name", device)); return 0; }
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) { memset(uuid, 0xa0 + device, 16); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    const char *name = which == 16 ? "cores" : which == 20 ? "mode" : which == 75 ? "major" : which == 76 ? "minor" : 0;
    *value = name ? number(name, device) : 32; /* the rest are limits, such as the size of a warp */
    return 0;
}
/* The real TensorFlow also calls these when it lists its devices. */
int cuDeviceGetPCIBusId(char *id, int size, int device) { snprintf(id, size, "0000:%02x:00.0", device + 1); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = number("total_mib", device) << 20; return 0; }
int nvmlInit_v2(void) { return outcome("nvml_init"); }

/* An NVML handle is that place plus one. */
#define CARD(name) number(name, handle - 1)
int nvmlInitWithFlags(unsigned flags) { return outcome("nvml_init"); }
const char *nvmlErrorString(int code) { return "simulated error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "%s", text("driver", 0)); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = number("card_count", 0); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return number("code", index); }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    for (*handle = 1; *handle <= number("card_count", 0); ++*handle)
        if (!strcmp(uuid, text("uuid", *handle - 1))) return 0;
    return NOT_FOUND;
}
int nvmlDeviceGetName(long handle, char *out, unsigned size) { snprintf(out, size, "%s", text("name", handle - 1)); return 0; }
int nvmlDeviceGetUUID(long handle, char *out, unsigned size) { snprintf(out, size, "%s", text("uuid", handle - 1)); return 0; }
int nvmlDeviceGetMemoryInfo(long handle, u64 *memory) {
    memory[0] = CARD("total_mib") << 20;
    memory[2] = CARD("used_mib") << 20;
    memory[1] = memory[0] - memory[2];
    return CARD("memory_code");
}
int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    rates[0] = CARD("utilisation");
    return CARD("utilisation") < 0 ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, u64 *mask) { *mask = CARD("throttle"); return 0; }
int nvmlDeviceGetClockInfo(long handle, int kind, unsigned *mhz) { *mhz = CARD("clock"); return 0; }
int nvmlDeviceGetMaxClockInfo(long handle, int kind, unsigned *mhz) { *mhz = 1900; return 0; }
int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *pending) {
    *now = *pending = CARD("mig");
    return *now ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned slot, long *instance) {
    return slot < CARD("instances") ? 0 : NOT_FOUND;
}

struct process { unsigned pid; u64 used; unsigned instances[2]; };
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *list) {
    *count = CARD("holder") != 0;
    if (!*count) return 0;
    if (!list) return INSUFFICIENT_SIZE;
    list->pid = CARD("holder");
    list->used = CARD("used_mib") << 20;
    return 0;
}
