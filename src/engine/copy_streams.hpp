// A copy on the model's stream would hold up the kernel behind it, so copies run beside the step before:
//
//   uploads        inputs 2 |            | inputs 3 |
//   stream     step 1 ...... | pick 1 | step 2 ...... | pick 2 |
//   downloads                         | tokens 1 |
#pragma once

#include <cstdint>

#include "runtime/stream.hpp"

namespace opsmith::engine {

class CopyStreams {
 public:
  explicit CopyStreams(OpsmithDevice device) : uploads_(device), downloads_(device) {}

  // No queued work may still use `to`. What is queued on `stream` afterwards sees the copy.
  void upload(const runtime::Stream& stream, void* to, const void* from, int64_t bytes) const {
    uploads_.copy(to, from, bytes);
    stream.wait_for(uploads_.record());
  }

  // Copies what the work queued on `stream` so far leaves in `from`. The event follows that work too.
  runtime::Event download(const runtime::Stream& stream, void* to, const void* from, int64_t bytes) const {
    downloads_.wait_for(stream.record());
    downloads_.copy(to, from, bytes);
    return downloads_.record();
  }

  void wait() const {
    uploads_.wait();
    downloads_.wait();
  }

 private:
  runtime::Stream uploads_;
  runtime::Stream downloads_;
};

}  // namespace opsmith::engine
