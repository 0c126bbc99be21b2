/* A stand-in for any of the CUDA libraries. */
#include <signal.h>
#include <stdlib.h>

static long number(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }

long cudnnGetVersion(void) {
    if (number("SIM_cudnn_0") == -1) raise(SIGSEGV);
    return number("SIM_cudnn_0");
}
long cudnnGetCudartVersion(void) { return number("SIM_cudnn_cuda_0"); }
int cudaRuntimeGetVersion(int *version) { *version = 12090; return 0; }
