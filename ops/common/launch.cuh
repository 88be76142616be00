// Launching kernels on a stream or into a graph, with overlap between one kernel and the next where the GPU allows.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <set>
#include <utility>

#include "common/check.cuh"
#include "common/gpu_limits.hpp"
#include "common/graph.cuh"
#include "opsmith/op.hpp"

namespace opsmith {

// A kernel launched with Launcher::overlapped may start while earlier ones still run. Until this returns it may read
// only what none of them writes, and may write nothing. Every thread of such a kernel must call it.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Unused = void>
__global__ void architecture_probe() {}

struct Grid {
  dim3 blocks;
  unsigned threads;
  unsigned shared_bytes = 0;
  unsigned cluster = 1;  // of blocks along x; more than one needs sm_90
  // How much of a multiprocessor's cache an overlapped kernel wants as shared memory. Two kernels share a
  // multiprocessor only if they split it alike.
  int shared_percent = 50;
};

// Where kernels go, and what they may assume there.
struct Launcher {
  cudaStream_t stream;
  int device;
  GpuLimits gpu;
  // Whether the kernels before the next one are known to leave its constants, such as weights, alone.
  bool may_overlap = false;
  // When set, kernels are added to it and not run.
  KernelChain* graph = nullptr;

  explicit Launcher(const Context& context)
      : stream(static_cast<cudaStream_t>(context.stream())), device(context.device().index) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, architecture_probe<>), "loading the kernels");
    gpu = within_architecture({attributes.ptxVersion, attribute(cudaDevAttrMultiProcessorCount),
                               attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                               attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
                               attribute(cudaDevAttrMaxThreadsPerMultiProcessor), attribute(cudaDevAttrL2CacheSize)});
  }

  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
    return value;
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid, std::type_identity_t<Parameters>... arguments) const {
    void* pointers[] = {&arguments...};
    submit(reinterpret_cast<void*>(kernel), grid, pointers, false);
  }

  // For kernels that call wait_for_earlier_kernels.
  template <class... Parameters>
  void overlapped(void (*kernel)(Parameters...), const Grid& grid,
                  std::type_identity_t<Parameters>... arguments) const {
    void* pointers[] = {&arguments...};
    submit(reinterpret_cast<void*>(kernel), grid, pointers, may_overlap && gpu.architecture >= 90);
  }

  // For a kernel whose blocks wait for one another, with any amount of shared memory. It goes on the stream. Returns
  // false if they cannot all run at once, as when the process has only a part of the GPU.
  template <class Parameter>
  bool together(void (*kernel)(Parameter), const Grid& grid, std::type_identity_t<Parameter> argument) const {
    const auto* entry = reinterpret_cast<const void*>(kernel);
    allow_all_shared_memory(entry);
    void* pointers[] = {&argument};
    const cudaError_t status =
        cudaLaunchCooperativeKernel(entry, grid.blocks, grid.threads, pointers, grid.shared_bytes, stream);
    if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorNotSupported) {
      cudaGetLastError();
      return false;
    }
    check(status, "launching a kernel");
    return true;
  }

 private:
  // For a kernel with no static shared memory. Always the most, since another thread may be launching it with another
  // size.
  void allow_all_shared_memory(const void* kernel) const {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.block_shared_bytes),
          "configuring a kernel");
  }

  // Configuring a kernel costs as much as launching it, so a Launcher and its copies do so once.
  bool is_new(const void* kernel, int setting) const { return configured_->emplace(kernel, setting).second; }

  void submit(void* kernel, const Grid& grid, void** arguments, bool overlap) const {
    if (grid.shared_bytes > 48 * 1024 && is_new(kernel, -1)) allow_all_shared_memory(kernel);
    if (overlap && is_new(kernel, grid.shared_percent)) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, grid.shared_percent),
            "configuring a kernel");
    }
    if (graph != nullptr) {
      return graph->append({kernel, grid.blocks, dim3(grid.threads), grid.shared_bytes, arguments, nullptr},
                           grid.cluster, overlap);
    }
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (overlap) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
    }
    const cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), grid.shared_bytes, stream, attributes, count};
    check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
  }

  using Settings = std::set<std::pair<const void*, int>>;
  std::shared_ptr<Settings> configured_ = std::make_shared<Settings>();
};

}  // namespace opsmith
