#include <curand.h>

#include <cstdio>

__global__ void twice(float* x) { x[threadIdx.x] *= 2; }

int main() {
  int version = 0;
  curandGetVersion(&version);
  std::printf("compiled for %d, cuRAND %d\n", __CUDA_ARCH_LIST__, version);
}
