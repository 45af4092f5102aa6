/* What the parts of the virtual GPU share.
 *
 * One library stands in for CUDA's runtime and driver, CUPTI, cuBLAS, cuDNN, NCCL and NVML, as far
 * as torch uses them. Kernels compute nothing: they only occupy their stream on a clock. A call that
 * is not here reaches NVIDIA's own library, which finds no driver and fails.
 *
 * "Guide" is NVIDIA's CUDA Programming Guide, on stream capture. "Reference" is the function's own
 * entry in cuda_runtime_api.h, or the error's in driver_types.h. The errors after a fork and in a
 * broken capture follow what torch's users report.
 */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cupti.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEVICES = 16, QUEUE_DEPTH = 1024, MIB = 1 << 20, HOST = -1 };
typedef enum { BF16, FP16, TF32, FP32, FP8, DTYPES } Dtype; /* as in common/peaks.py */

#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))
#define EACH(item, list) for (__typeof__(list) item = list; item; item = item->next)
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define TRY(expression) do { int error_ = (expression); if (error_) return error_; } while (0)
#define REQUIRE(condition, error) do { if (!(condition)) return fail(error); } while (0)
/* Exports a function of this file as `name`. It may leave out the arguments after those it uses. */
#define EXPORT(name, function) \
    extern __typeof__(function) name##_ __asm__(#name) __attribute__((alias(#function)))
#define SUCCEEDS(name) int name##_(void) __asm__(#name); int name##_(void) { return 0; }
#define FAILS(name, error) int name##_(void) __asm__(#name); int name##_(void) { return error; }

#pragma GCC visibility push(hidden)

/* process.c: the settings, the lock, and what every call does first and last. */

extern struct Settings {
    const char *name;
    int devices, major, minor, multiprocessors, threads, shared_kib;
    size_t memory_bytes, context_bytes;
    bool overdraws; /* allocations succeed past the device's size */
    double flops_per_ns[DTYPES], memory_bytes_per_ns, link_bytes_per_ns;
    double pace;   /* 1 for work that takes about its real time, 0 for work that takes none */
    long cupti_ns; /* what a launch costs the host while CUPTI is attached; negative for no CUPTI */
} settings;

extern struct Counts { long calls, launches, syncs, threads, calls_after_fork, teardowns, selections; } *counts;
extern struct Device { int index; bool has_context; size_t used_bytes; } devices[MOST_DEVICES];
extern int visible_devices;
extern __thread int current_device;

typedef struct {
    CUpti_CallbackDomain domain;
    CUpti_CallbackId id;
    const char *name;
    long start;
    uint32_t correlation;
    int error;
} Call;
extern __thread Call call;

/* Each opens a call, which holds the lock until it returns. CUPTI records those with an id. */
#define OPEN_CALL(...) \
    __attribute__((cleanup(close_call))) int opened_ = open_call((Call){__VA_ARGS__}); TRY(opened_)
#define UNTRACED OPEN_CALL(CUPTI_CB_DOMAIN_RUNTIME_API)
#define DRIVER(id) OPEN_CALL(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##id, #id)
#define RUNTIME(id) OPEN_CALL(CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_##id, #id)
/* As RUNTIME, for a call that makes the current device's context. */
#define IN_CONTEXT(id) RUNTIME(id); make_context(current_device)
#define LOCKED __attribute__((cleanup(release_lock))) int locked_ = take_lock()

int open_call(Call opened);
void close_call(int *opened);
int take_lock(void);
void release_lock(int *locked);
int fail(int error);
void make_context(int device);
bool device_exists(int device);
void device_uuid(int index, char bytes[16]);
long now(void);
void sleep_until(long time);

/* timeline.c: when queued work runs, and the rules of stream capture. */

typedef struct {
    CUpti_ActivityKind kind; /* a kernel, a copy or a memset */
    long ns;
    const char *name;
    dim3 grid, block;
    size_t bytes;
    CUpti_ActivityMemcpyKind direction;
    CUpti_ActivityMemoryKind from, to;
} Work;
typedef struct CUgraph_st { size_t length; Work *nodes; } Graph;
typedef struct Capture {
    struct Capture *next;
    struct CUstream_st *origin; /* NULL once it has ended */
    Graph *graph;
    enum cudaStreamCaptureMode mode;
    const void *thread;
    unsigned long long id;
    bool is_invalid;
} Capture;
typedef struct CUstream_st {
    struct CUstream_st *next;
    int id, device, priority;
    long idle_at, queued, ends[QUEUE_DEPTH];
    Capture *capture;
    bool is_unjoined; /* it holds captured work that no event has passed on */
} Stream;
typedef struct CUevent_st { int id, device; unsigned flags; long reached_at; Capture *capture; } Event;

extern Stream *streams;
extern Capture *captures;
extern __thread enum cudaStreamCaptureMode capture_mode;
extern double clock_share; /* of the full clock rate; under 1 while a test throttles the device */

Stream *new_stream(int device, int priority);
Stream *stream_of(cudaStream_t handle);
long device_idle_at(int device);
long duration_ns(double amount, double amount_per_ns);
int enqueue(Stream *stream, Work work);
int replay(Stream *stream, const Graph *graph);
int launch(cudaStream_t handle, const char *name, dim3 grid, dim3 block, long ns);
int launch_for_library(cudaStream_t handle, const char *name, long ns);
void wait_until(long time);
int invalidate(Capture *capture, int error);
int check_unsafe_call(void);
int check_stream_is_readable(Stream *stream);

/* memory.c: blocks of address space, and the few values that they hold. */

typedef struct { char *start; size_t size; int device; } Block;
size_t free_bytes(int device);
bool has_room(int device, size_t size);
void *map_pages(void *at, size_t size, int protection);
void add_block(void *start, size_t size, int device);
Block *block_at(const void *address);
void remove_block(Block *block);
void copy_values(void *to, const void *from, size_t size);
void fill_values(void *to, size_t count, const void *value, size_t value_size);
void forget_values(void *start, size_t size);

/* torch.c */

void run_if_fill(const char *kernel, void **arguments);
bool selects_by_value(const char *kernel);
long multi_tensor_ns(const char *kernel, dim3 grid);

/* cupti.c: each records nothing unless a profiler asked for it. */

void trace_call_start(void);
void trace_call_end(void);
void trace_work(const Stream *stream, const Work *work, long start, long end);
void trace_event(const Stream *stream, const Event *event);
void trace_wait(CUpti_ActivitySynchronizationType type, const Stream *stream, const Event *event);
void call_subscriber(void);

#pragma GCC visibility pop
