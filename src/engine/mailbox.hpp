// The requests that callers have not finished with, and their outputs until they are taken.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/request.hpp"
#include "engine/sequence.hpp"

namespace opsmith::engine {

// Lists of ids ascend, and are searched: a call costs what it finds, not what it is asked about.
class Mailbox {
 public:
  void open(const std::vector<SequencePtr>& samples);

  // Drops it if its sample has been closed.
  void deliver(Output output);
  std::vector<Output> take(std::span<const RequestId> ids);

  // Whether any of them has a sample that has not finished.
  bool expects(std::span<const RequestId> ids) const;

  // Drops the outputs of one sample or of all, and appends those that had not finished.
  void close(RequestId id, std::optional<int32_t> sample, std::vector<SequencePtr>& unfinished);

 private:
  struct Open {
    std::vector<SequencePtr> samples;  // null once finished
    int64_t count = 0;                 // of the others
  };

  std::map<RequestId, Open> open_;
  std::map<RequestId, std::vector<Output>> ready_;
};

}  // namespace opsmith::engine
