/* The kiln runtime: loads a compiled artifact and launches it on DLPack tensors.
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
  KILN_INVALID = 1,      /* The artifact or launch breaks a rule. Nothing was written. */
  KILN_FAULT = 2,        /* A kernel met bad data, such as an out-of-range index. */
  KILN_INCOMPATIBLE = 3, /* The artifact does not suit this machine or this runtime. */
  KILN_UNAVAILABLE = 5,  /* No driver, no GPU or no memory. */
  KILN_INTERNAL = 7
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
  void* stream; /* A CUstream of the device's primary context. */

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

/* The calling thread's last failure, as one line. Valid until its next failure. */
KILN_API const char* kiln_last_error(void);

/* The artifact ABI that this runtime reads, for a CompileRequest. */
KILN_API uint32_t kiln_artifact_abi(void);

/* Writes a device's target for a CompileRequest, such as "cuda:sm_90". 32 bytes are enough. */
KILN_API KilnStatus kiln_target(DLDevice device, char* target, size_t capacity);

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
