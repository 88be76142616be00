#include "engine/mailbox.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace opsmith::engine {
namespace {

// The first entry whose key is among the ids, which lose those before it. Each side skips ahead to the other.
template <class Map>
auto first_among(Map& map, std::span<const RequestId>& ids) {
  while (!ids.empty()) {
    const auto entry = map.lower_bound(ids.front());
    if (entry == map.end() || entry->first == ids.front()) return entry;
    ids = {std::ranges::lower_bound(ids, entry->first), ids.end()};
  }
  return map.end();
}

}  // namespace

void Mailbox::open(const std::vector<SequencePtr>& samples) {
  open_.emplace(samples.front()->id, Open{samples, std::ssize(samples)});
}

void Mailbox::deliver(Output output) {
  const auto entry = open_.find(output.request);
  if (entry == open_.end() || !entry->second.samples[output.sample]) return;
  if (output.finish != Finish::kNone) {
    entry->second.samples[output.sample].reset();
    if (--entry->second.count == 0) open_.erase(entry);
  }
  std::vector<Output>& outputs = ready_[output.request];
  outputs.push_back(std::move(output));
}

std::vector<Output> Mailbox::take(std::span<const RequestId> ids) {
  std::vector<Output> outputs;
  for (auto entry = first_among(ready_, ids); entry != ready_.end(); entry = first_among(ready_, ids)) {
    std::ranges::move(entry->second, std::back_inserter(outputs));
    ready_.erase(entry);
    ids = ids.subspan(1);
  }
  return outputs;
}

bool Mailbox::expects(std::span<const RequestId> ids) const { return first_among(open_, ids) != open_.end(); }

void Mailbox::close(RequestId id, std::optional<int32_t> sample, std::vector<SequencePtr>& unfinished) {
  if (const auto entry = ready_.find(id); entry != ready_.end()) {
    std::erase_if(entry->second, [&](const Output& output) { return !sample || output.sample == *sample; });
    if (entry->second.empty()) ready_.erase(entry);
  }
  const auto entry = open_.find(id);
  if (entry == open_.end()) return;
  std::span<SequencePtr> samples = entry->second.samples;
  if (sample && (*sample < 0 || *sample >= std::ssize(samples))) return;
  for (SequencePtr& sequence : sample ? samples.subspan(*sample, 1) : samples) {
    if (!sequence) continue;
    unfinished.push_back(std::exchange(sequence, nullptr));
    --entry->second.count;
  }
  if (entry->second.count == 0) open_.erase(entry);
}

}  // namespace opsmith::engine
