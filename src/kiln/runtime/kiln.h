/* kiln's C API: compiles a graph to an artifact, loads that, and launches it on DLPack tensors.
 *
 * Every function is thread-safe. One that fails returns a status other than KILN_OK, and
 * kiln_last_error() then says why. */
#ifndef KILN_RUNTIME_KILN_H_
#define KILN_RUNTIME_KILN_H_

/* NOLINTBEGIN(modernize-use-using) */

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KILN_API __attribute__((visibility("default")))

typedef enum {
  KILN_OK = 0,
  KILN_INVALID = 1,      /* The graph, artifact or launch breaks a rule. Nothing was written. */
  KILN_FAULT = 2,        /* A kernel met bad data, such as an out-of-range index. */
  KILN_INCOMPATIBLE = 3, /* The artifact does not suit this machine or this runtime. */
  KILN_BUSY = 4,         /* The service is overloaded. It is worth trying again later. */
  KILN_UNAVAILABLE = 5,  /* No server, compiler, driver, GPU or memory. */
  KILN_DENIED = 6,       /* The service's credentials are missing or wrong. */
  KILN_INTERNAL = 7,     /* A bug, or a compile that ran out of time or memory. */
  KILN_DEADLINE_EXCEEDED = 8
} KilnStatus;

#define KILN_MAX_RANK 8

typedef struct KilnKernel KilnKernel;

typedef struct {
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[KILN_MAX_RANK];
} KilnTensorType;

typedef struct {
  DLDeviceType device_type; /* kDLCPU or kDLCUDA. */
  size_t input_count;
  size_t output_count;
  size_t scalar_count;
} KilnSignature;

typedef struct {
  DLDataTypeCode code; /* kDLFloat, kDLInt or kDLUInt: which member holds the value. */
  union {
    double f64;
    int64_t i64;
    uint64_t u64;
  } value;
} KilnScalar;

/* Zero is the default of every field. */
typedef struct {
  const KilnScalar* scalars;
  size_t scalar_count;
  void* stream; /* A CUstream. A default stream is the current context's. */

  /* Temporary memory is on the launch's device. It is `scratch`, aligned to 256 bytes, or else
   * comes from `allocate`, or else from memory that kiln keeps. `release` is called before the
   * launch returns, so on a GPU it must reuse memory in the stream's order. */
  void* scratch;
  size_t scratch_bytes;
  void* (*allocate)(void* context, size_t bytes);
  void (*release)(void* context, void* memory);
  void* allocator_context;

  /* Replaces OpenMP: calls job(state, i) for each i in [0, count), on any threads, and waits. */
  void (*parallel_for)(void* context, int count, void (*job)(void* state, int index), void* state);
  void* parallel_context;
  int threads;
} KilnLaunchOptions;

enum {
  KILN_FORMAT_JSON = 0,    /* A tensor graph, with plain or wire-form nodes, or an event kernel. */
  KILN_FORMAT_REGION = 1,  /* A KGRM region, which takes its types from the examples. */
  KILN_FORMAT_PROTOBUF = 2 /* A serialized kiln.v1.Program. */
};

/* Zero is the default of every field after `size`. */
typedef struct {
  const void* data;
  size_t size;
  int format;

  /* One for each input, or none. The kernel is specialised to their extents and strides, or with
   * `keep_symbols` to their strides alone. Their data is not read, and may be null. */
  const DLTensor* examples;
  size_t example_count;
  int keep_symbols;
} KilnGraph;

/* Zero is the default of every field. All other options come from their KILN_ variables. */
typedef struct {
  /* "host", "cuda", or a name such as "cuda:sm_90". Null is where the examples are, or the host. */
  const char* target;
  /* HOST:PORT or unix:PATH. Null is KILN_SERVER, and "" compiles locally. */
  const char* server;
  /* The longest that the call may take. A compile that is still running then carries on, so a later
   * call may find it cached. */
  double timeout_seconds;
  int no_cache; /* Reads and writes no cache, for timing compiles. */
} KilnCompileOptions;

/* The outcome of one graph. Its pointers are valid until kiln_release. */
typedef struct {
  KilnStatus status;
  const char* error; /* Null on success. On failure, the rest is null. */

  const void* data; /* What kiln_load and kiln_cost take. */
  size_t size;
  const char* key;         /* Its cache key, in hex. */
  const char* origin;      /* "compiled", "joined", "memory", "disk" or "shared". */
  const char* fingerprint; /* The build of the compiler that made it. */
  uint64_t fallbacks;      /* Graphs so far compiled locally for want of the service. */

  struct KilnArtifactStorage* storage;
} KilnArtifact;

/* What one launch is estimated to take. */
typedef struct {
  double launches;     /* Kernels run. */
  double bytes;        /* The sizes of the buffers that each of them reads and writes. */
  double flops;        /* Of the matrix products. */
  double microseconds; /* On a nominal machine of the target; 0 if the cost model cannot say. */
} KilnCost;

/* The calling thread's last failure, as one line. Valid until its next failure. */
KILN_API const char* kiln_last_error(void);

/* The artifact ABI that this runtime reads, for a CompileRequest. */
KILN_API uint32_t kiln_artifact_abi(void);

/* Writes a device's target for a CompileRequest, such as "cuda:sm_90". 32 bytes are enough. */
KILN_API KilnStatus kiln_target(DLDevice device, char* target, size_t capacity);

/* Asks the caches, the server or the local compiler, through a child process that it starts once.
 * `options` may be null. It fills in `artifact` even on failure, so always release that. */
KILN_API KilnStatus kiln_compile(const KilnGraph* graph, const KilnCompileOptions* options,
                                 KilnArtifact* artifact);

/* Compiles side by side, and fills in an artifact for each graph. A bad graph does not stop the
 * others. Returns the first failure's status. */
KILN_API KilnStatus kiln_compile_batch(const KilnGraph* graphs, size_t count,
                                       const KilnCompileOptions* options, KilnArtifact* artifacts);

/* Frees what `artifact` points to, and zeroes it. Kernels loaded from it live on. */
KILN_API void kiln_release(KilnArtifact* artifact);

/* Loads nothing, so the target may be another machine's. A kernel with symbols is KILN_INVALID. */
KILN_API KilnStatus kiln_cost(const void* artifact, size_t size, KilnCost* cost);

/* Copies what it needs from `artifact`. The artifact holds machine code: it must be trusted. */
KILN_API KilnStatus kiln_load(const void* artifact, size_t size, KilnKernel** kernel);

/* No call on the kernel may be in progress. Null is allowed. */
KILN_API void kiln_free(KilnKernel* kernel);

KILN_API KilnSignature kiln_signature(const KilnKernel* kernel);

/* An extent that depends on a symbol is -1. */
KILN_API KilnStatus kiln_input_type(const KilnKernel* kernel, size_t input, KilnTensorType* type);

/* Fills one type for each output. Like kiln_scratch_size, it reads none of the inputs' data. */
KILN_API KilnStatus kiln_output_types(const KilnKernel* kernel, const DLTensor* inputs,
                                      size_t input_count, KilnTensorType* types);

KILN_API KilnStatus kiln_scratch_size(const KilnKernel* kernel, const DLTensor* inputs,
                                      size_t input_count, size_t* bytes);

/* Both of those at once, for the scalars of `options`, which a graph with scalars in its extents
 * needs. Any of the last three arguments may be null. */
KILN_API KilnStatus kiln_launch_sizes(const KilnKernel* kernel, const DLTensor* inputs,
                                      size_t input_count, const KilnLaunchOptions* options,
                                      KilnTensorType* types, size_t* scratch_bytes);

/* Outputs are row-major and may overlap inputs. `options` may be null. On a GPU this only
 * enqueues, and a fault is reported by the next launch or by kiln_check. */
KILN_API KilnStatus kiln_launch(const KilnKernel* kernel, const DLTensor* inputs,
                                size_t input_count, const DLTensor* outputs, size_t output_count,
                                const KilnLaunchOptions* options);

/* Waits for the GPUs that the kernel has run on, and reports any fault not yet reported. */
KILN_API KilnStatus kiln_check(const KilnKernel* kernel);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-use-using) */

#endif
