/* The engine's part of what libopsmith exports. It is plain C; engine.hpp wraps it, and docs/cpp.md describes both. */
#ifndef OPSMITH_ENGINE_ABI_H
#define OPSMITH_ENGINE_ABI_H

#include "opsmith/host_abi.h"

#ifdef __cplusplus
extern "C" {
#endif

/* It changes whenever a struct below does. */
#define OPSMITH_ENGINE_ABI_VERSION 1

typedef struct OpsmithEngine OpsmithEngine;

/* Null and 0 ask for the defaults. */
typedef struct OpsmithEngineOptions {
  int32_t abi_version; /* OPSMITH_ENGINE_ABI_VERSION */
  OpsmithDevice device;
  const char* dtype;
  const char* weights;
  int64_t max_model_len;
  int64_t kv_cache_memory_bytes;
} OpsmithEngineOptions;

/* A prompt and its sampling settings. There are no defaults here: set every field. */
typedef struct OpsmithRequest {
  const int32_t* tokens;
  int64_t token_count;
  double temperature;
  double top_p;
  double min_p;
  double repetition_penalty;
  int64_t top_k;
  int64_t n;
  int64_t min_tokens;
  int64_t max_tokens;
  int64_t logprobs; /* -1 for none */
  uint64_t seed;
  int32_t has_seed;
  int32_t ignore_eos;
  const int32_t* stop_token_ids;
  int64_t stop_token_count;
} OpsmithRequest;

enum { OPSMITH_FINISH_NONE = 0, OPSMITH_FINISH_STOP = 1, OPSMITH_FINISH_LENGTH = 2 };

typedef struct OpsmithLogprob {
  int32_t token;
  float logprob;
  int32_t rank; /* from 1 */
} OpsmithLogprob;

/* One new token. */
typedef struct OpsmithOutput {
  int64_t request; /* its index in the call */
  int32_t sample;
  int32_t token;
  int32_t finish;
  int32_t logprob_count;
  const OpsmithLogprob* logprobs; /* the token's own, then the best tokens' */
} OpsmithOutput;

/* Runs on the calling thread, and returns 0 to end the call's requests. `output` is valid only until then. */
typedef int32_t (*OpsmithReceiver)(const OpsmithOutput* output, void* closure);

/* These two return a status. Unless it is OPSMITH_OK, `error` has been given a message. */
OPSMITH_HOST_API int32_t opsmith_engine_open(const char* folder, const OpsmithEngineOptions* options,
                                             OpsmithSink progress, OpsmithEngine** engine, OpsmithSink error);
/* Returns when the requests have ended. Calls from several threads share the engine's steps. */
OPSMITH_HOST_API int32_t opsmith_engine_generate(OpsmithEngine* engine, const OpsmithRequest* requests, int64_t count,
                                                 OpsmithReceiver receive, void* closure, OpsmithSink error);

/* It takes null. No call may be running. */
OPSMITH_HOST_API void opsmith_engine_close(OpsmithEngine* engine);

#ifdef __cplusplus
}
#endif

#endif
