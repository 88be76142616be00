#pragma once
#ifdef WITH_TRACE
#include <cstdio>
#include <cstdlib>
#include <vector>
__device__ unsigned trace_data[132][80][8];
__shared__ int trace_phase;
#define TRACE_PHASE(p) do { if (threadIdx.x == 0) trace_phase = (p); } while (0)
#define TRACE(i) do { if (threadIdx.x == 0) trace_data[blockIdx.x][trace_phase][i] = (unsigned)clock(); } while (0)
#define TRACE_DUMP(program) if (getenv("T_TRACE") && program.first_layer == 0) { cudaDeviceSynchronize(); std::vector<unsigned> h(132*80*8); cudaMemcpyFromSymbol(h.data(), trace_data, h.size()*4); FILE* f = fopen(getenv("T_TRACE"), "wb"); fwrite(h.data(), 4, h.size(), f); fclose(f); }
#else
#define TRACE_PHASE(p)
#define TRACE(i)
#define TRACE_DUMP(p)
#endif
