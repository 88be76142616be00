// The jobs of a mixture of experts. No launch depends on the routes, so a graph serves whichever experts are chosen.
#pragma once

#include "common/launch.cuh"
#include "stack.hpp"

namespace opsmith::inference::moe {

// `room` holds routing_workspace floats.
void launch_routing(const Launcher& launcher, const Routing& job, float* room);

// `room` holds backend_workspace floats. `model_type` is as in Surroundings.
void launch_grouped(const Launcher& launcher, const GroupedProjection& job, float* room, Type model_type);

void launch_weighted_sum(const Launcher& launcher, const WeightedSum& job);

// A layer's four jobs in a row. `next` is optional: the first projection after them.
struct RoutedMlp {
  const Routing& routing;
  const GroupedProjection& up;
  const GroupedProjection& down;
  const WeightedSum& sum;
  const Projection* next;
};

// The same as launching each, with less waiting between them.
void launch_routed_mlp(Launcher launcher, const RoutedMlp& jobs, float* room, Type model_type);

// The types in which the two products of so many tokens should leave their outputs.
ExpertTypes output_types(const Launcher& launcher, const Experts& experts, int64_t tokens, Type model_type);

}  // namespace opsmith::inference::moe
