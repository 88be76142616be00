/* The binary interface between an op library and whoever calls it. Plain C: no exception, C++ type or allocation
 * crosses it. Within one version, fields are only ever added at the end of OpsmithContext and OpsmithTable. */
#ifndef OPSMITH_ABI_H
#define OPSMITH_ABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OPSMITH_ABI_VERSION 1
#define OPSMITH_TABLE_SYMBOL "opsmith_table"

#ifdef _WIN32
#define OPSMITH_EXPORT __declspec(dllexport)
#else
#define OPSMITH_EXPORT __attribute__((visibility("default")))
#endif

/* Device and type codes are DLPack's. */
enum { OPSMITH_DEVICE_CPU = 1, OPSMITH_DEVICE_CUDA = 2 };
enum {
  OPSMITH_TYPE_INT = 0,
  OPSMITH_TYPE_UINT = 1,
  OPSMITH_TYPE_FLOAT = 2,
  OPSMITH_TYPE_BFLOAT = 4,
  OPSMITH_TYPE_BOOL = 6
};

enum { OPSMITH_OK = 0, OPSMITH_INVALID_ARGUMENT = 1, OPSMITH_OUT_OF_MEMORY = 2, OPSMITH_FAILED = 3 };

/* AVX2 implies FMA and F16C. AVX512 implies AVX2 and the F, BW, DQ and VL subsets. */
enum { OPSMITH_ISA_BASELINE = 0, OPSMITH_ISA_AVX2 = 1, OPSMITH_ISA_AVX512 = 2, OPSMITH_ISA_NEON = 3 };

enum {
  OPSMITH_NONE = 0,
  OPSMITH_BOOL = 1,
  OPSMITH_INT = 2,
  OPSMITH_FLOAT = 3,
  OPSMITH_STRING = 4,
  OPSMITH_TENSOR = 5,
  OPSMITH_HANDLE = 6,
  OPSMITH_LIST = 7
};

typedef struct OpsmithDevice {
  int32_t type;
  int32_t index;
} OpsmithDevice;

typedef struct OpsmithType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} OpsmithType;

/* Laid out as DLTensor. Strides count elements and are never null when ndim > 0. */
typedef struct OpsmithTensor {
  void* data;
  OpsmithDevice device;
  int32_t ndim;
  OpsmithType type;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
} OpsmithTensor;

/* Whatever a value points to, a tensor's elements and a handle aside, is valid only during the call. */
typedef struct OpsmithValue {
  int32_t kind;
  int64_t count; /* of a list's items */
  union {
    int64_t integer; /* and bool */
    double real;
    const char* string; /* UTF-8 */
    const OpsmithTensor* tensor;
    void* handle;
    const struct OpsmithValue* items;
  } as;
} OpsmithValue;

typedef void (*OpsmithTask)(int64_t begin, int64_t end, void* closure);

typedef struct OpsmithContext {
  OpsmithDevice device; /* where the call runs; the caller makes a GPU current, and ops check their tensors */
  void* stream;         /* a cudaStream_t, or null on the CPU */
  int32_t isa;          /* the best instruction set that the op may use */
  int32_t threads;      /* the most tasks that parallel_for runs at once */
  /* Splits [0, count) into ranges of about `grain` items or more, runs `task` on each and waits for them all. */
  void (*parallel_for)(void* pool, int64_t count, int64_t grain, OpsmithTask task, void* closure);
  void* pool;
  char* error; /* receives a null-terminated message when the status is not OPSMITH_OK */
  int64_t error_capacity;
} OpsmithContext;

/* Returns a status. `result` is written on success only, and is never a string, a tensor or a list. */
typedef int32_t (*OpsmithEntry)(const OpsmithContext* context, const OpsmithValue* arguments, int32_t count,
                                OpsmithValue* result);

/* A signature reads "(Tensor x, Tensor! out, float factor)", followed by "-> int" where there is a result.
 * The types are Tensor, Handle, bool, int, float and str. After a type come, in this order, "!" if the op writes the
 * tensor, "?" if the value may be None, and "[]" for a list of such values. */
typedef struct OpsmithFunction {
  const char* name;
  const char* signature;
  OpsmithEntry entry;
} OpsmithFunction;

typedef struct OpsmithTable {
  int32_t abi_version;
  int32_t function_count;
  const OpsmithFunction* functions;
  /* A handle may keep pointing at the tensors that it was made from: the caller keeps them alive until this call. */
  void (*destroy_handle)(void* handle);
} OpsmithTable;

/* The type of the one symbol that an op library exports. */
typedef const OpsmithTable* (*OpsmithTableGetter)(void);

#ifdef __cplusplus
}
#endif

#endif
