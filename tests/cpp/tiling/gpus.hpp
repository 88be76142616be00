// Real GPUs' limits, from their makers' specifications.
#pragma once

#include "common/gpu_limits.hpp"

namespace opsmith {

inline constexpr GpuLimits kT4{75, 40, 64 << 10, 64 << 10, 1024, 4 << 20};
inline constexpr GpuLimits kA100{80, 108, 163 << 10, 164 << 10, 2048, 40 << 20};
inline constexpr GpuLimits kRtx3060{86, 28, 99 << 10, 100 << 10, 1536, 2304 << 10};
inline constexpr GpuLimits kRtx4090{89, 128, 99 << 10, 100 << 10, 1536, 72 << 20};
inline constexpr GpuLimits kH100{90, 132, 227 << 10, 228 << 10, 2048, 50 << 20};
inline constexpr GpuLimits kH100Slice{90, 16, 227 << 10, 228 << 10, 2048, 6 << 20};
inline constexpr GpuLimits kRtx5090{120, 170, 99 << 10, 100 << 10, 1536, 96 << 20};

inline constexpr GpuLimits kGpus[] = {kT4, kA100, kRtx3060, kRtx4090, kH100, kH100Slice, kRtx5090};

}  // namespace opsmith
