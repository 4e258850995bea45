// The calls of the CUDA runtime that torch makes, for one H100 whose memory is the host's.
// It is preloaded, so torch's own allocator, streams and choice of kernels run unchanged.
// Work is done when it is queued. Any call that is missing here reaches the real runtime, and fails there.

#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MEMORY (80UL << 30)
#define SUCCEEDS(name, ...) cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
#define ANSWERS(name, value, ...) cudaError_t name(__VA_ARGS__) { *answer = value; return cudaSuccess; }

// The device

static const struct cudaDeviceProp H100 = {
    .name = "NVIDIA H100 80GB HBM3",
    .major = 9,
    .minor = 0,
    .totalGlobalMem = MEMORY,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .regsPerMultiprocessor = 65536,
    .memoryBusWidth = 5120,
    .l2CacheSize = 50 << 20,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
};

ANSWERS(cudaGetDeviceCount, 1, int *answer)
ANSWERS(cudaGetDevice, 0, int *answer)
ANSWERS(cudaGetDeviceProperties, H100, struct cudaDeviceProp *answer, int device)
ANSWERS(cudaDriverGetVersion, CUDART_VERSION, int *answer)
SUCCEEDS(cudaSetDevice, int device)
SUCCEEDS(cudaGetLastError, void)

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    if (attribute != cudaDevAttrClockRate && attribute != cudaDevAttrMemoryClockRate) return cudaErrorNotSupported;
    *value = attribute == cudaDevAttrClockRate ? 1980000 : 2619000;  // kHz
    return cudaSuccess;
}

// The one call that goes to the driver, for which this library has the driver's name.
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *is_active = 1;
    return 0;
}

// Memory

cudaError_t cudaMalloc(void **address, size_t size) {
    if (posix_memalign(address, 512, size)) return cudaErrorMemoryAllocation;
    memset(*address, 0xFF, size);  // NaN in every float type
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    free(address);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) { return cudaMalloc(address, size); }

cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = MEMORY;
    return cudaSuccess;
}

// Streams and events

void (*on_record)(cudaEvent_t);
void (*on_host_wait)(cudaEvent_t);  // for all work so far, if there is no event

static void *new_handle(void) {
    static uintptr_t last = 1024;  // small numbers name the default streams
    return (void *)__atomic_add_fetch(&last, 8, __ATOMIC_RELAXED);
}

static cudaError_t report(void (*listener)(cudaEvent_t), cudaEvent_t event) {
    if (listener) listener(event);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

ANSWERS(cudaStreamCreateWithPriority, new_handle(), cudaStream_t *answer, unsigned flags, int priority)
ANSWERS(cudaStreamIsCapturing, cudaStreamCaptureStatusNone, cudaStream_t stream, enum cudaStreamCaptureStatus *answer)
ANSWERS(cudaEventCreateWithFlags, new_handle(), cudaEvent_t *answer, unsigned flags)
ANSWERS(cudaStreamGetCaptureInfo, cudaStreamCaptureStatusNone, cudaStream_t stream,
        enum cudaStreamCaptureStatus *answer, unsigned long long *id, cudaGraph_t *graph,
        const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode, enum cudaStreamCaptureMode *mode)
SUCCEEDS(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags)
SUCCEEDS(cudaEventQuery, cudaEvent_t event)
SUCCEEDS(cudaEventDestroy, cudaEvent_t event)

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return report(on_record, event); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return report(on_record, event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return report(on_host_wait, event); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return report(on_host_wait, NULL); }

cudaError_t cudaDeviceSynchronize(void) { return report(on_host_wait, NULL); }
