// A CUDA graph of kernels that run one after another. It is built node by node, because stream capture fails if
// another thread synchronises the device meanwhile.
#pragma once

#include <cuda_runtime.h>

#include <memory>

#include "common/check.cuh"

namespace opsmith {

struct GraphDeleter {
  void operator()(cudaGraph_t graph) const { cudaGraphDestroy(graph); }
  void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
};

// May be destroyed while it runs.
using ExecutableGraph = std::unique_ptr<CUgraphExec_st, GraphDeleter>;

class KernelChain {
 public:
  KernelChain() {
    cudaGraph_t graph = nullptr;
    check(cudaGraphCreate(&graph, 0), "creating a graph");
    graph_.reset(graph);
  }

  // With `overlap`, the kernel may start as soon as the one before lets it.
  void append(const cudaKernelNodeParams& kernel, unsigned cluster, bool overlap) {
    const bool early = overlap && last_ != nullptr && has_early_edges();
    cudaGraphNode_t node = nullptr;
    check(cudaGraphAddKernelNode(&node, graph_.get(), &last_, last_ == nullptr || early ? 0 : 1, &kernel),
          "adding a kernel to a graph");
    if (cluster > 1) {
      cudaKernelNodeAttrValue value{};
      value.clusterDim = {cluster, 1, 1};
      check(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeClusterDimension, &value), "clustering a kernel");
    }
    if (early) add_early_edge(node);
    last_ = node;
  }

  ExecutableGraph instantiate() const {
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiateWithFlags(&executable, graph_.get(), 0), "instantiating a graph");
    return ExecutableGraph(executable);
  }

 private:
  // Both the toolkit and the driver must be from CUDA 12.3 on.
  static bool has_early_edges() {
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "querying the driver");
    return CUDART_VERSION >= 12030 && driver >= 12030;
  }

  void add_early_edge([[maybe_unused]] cudaGraphNode_t node) {
#if CUDART_VERSION >= 12030
    cudaGraphEdgeData edge{};
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
#if CUDART_VERSION >= 13000
    check(cudaGraphAddDependencies(graph_.get(), &last_, &node, &edge, 1), "linking a graph's kernels");
#else
    check(cudaGraphAddDependencies_v2(graph_.get(), &last_, &node, &edge, 1), "linking a graph's kernels");
#endif
#endif
  }

  std::unique_ptr<CUgraph_st, GraphDeleter> graph_;
  cudaGraphNode_t last_ = nullptr;
};

}  // namespace opsmith
