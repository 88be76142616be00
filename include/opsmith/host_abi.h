/* What libopsmith exports. It is plain C, so a program may use any compiler and C++ library. host.hpp wraps it. */
#ifndef OPSMITH_HOST_ABI_H
#define OPSMITH_HOST_ABI_H

#include "opsmith/abi.h"

#if defined(_WIN32) && !defined(OPSMITH_BUILDING_HOST)
#define OPSMITH_HOST_API __declspec(dllimport)
#else
#define OPSMITH_HOST_API OPSMITH_EXPORT
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* One more kind of value: a tensor that is refused where the function would write it. */
enum { OPSMITH_CONST_TENSOR = 256 };

typedef struct OpsmithOp OpsmithOp;

/* Receives UTF-8 text, valid only during `write`, on the calling thread. `write` may be null. */
typedef struct OpsmithSink {
  void (*write)(const char* text, void* closure);
  void* closure;
} OpsmithSink;

/* These two return a status. Unless it is OPSMITH_OK, `error` has been given a message. */
OPSMITH_HOST_API int32_t opsmith_open(const char* name_or_folder, OpsmithDevice device, OpsmithSink progress,
                                      OpsmithOp** op, OpsmithSink error);
/* On entry, result->kind is the kind wanted, or OPSMITH_NONE to drop the result. A handle among the arguments is one
 * that an earlier call returned. A returned one is null if the function made none. */
OPSMITH_HOST_API int32_t opsmith_call(OpsmithOp* op, const char* function, void* stream, const OpsmithValue* arguments,
                                      int32_t count, OpsmithValue* result, OpsmithSink error);

/* Both take null. A handle may outlive its op. */
OPSMITH_HOST_API void opsmith_close(OpsmithOp* op);
OPSMITH_HOST_API void opsmith_destroy_handle(void* handle);

#ifdef __cplusplus
}
#endif

#endif
