// Keeps each sequence's page table: finds its prefix in the cache, adds pages at its end, and frees them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/page_pool.hpp"
#include "engine/sequence.hpp"

namespace opsmith::engine {

// The most pages that a sequence of that length needs at once. A `window` of 0 means none.
int64_t pages_needed(int64_t length, int64_t page_size, int64_t window);

class PageTables {
 public:
  PageTables(PagePool& pool, int64_t window) : pool_(pool), window_(window) {}

  // Starts an empty table with the longest prefix that the cache has. The last token is always left to compute, since
  // its logits are needed, so no shared page is ever written.
  void match_prefix(Sequence& sequence);

  // How many pages it still lacks, to compute all its tokens.
  int64_t missing(const Sequence& sequence) const;

  // Makes room for `count` more tokens, and returns for how many of them there is room.
  int64_t extend(Sequence& sequence, int64_t count);

  // Publishes the pages that have become full, and releases those that have left the window. Later steps may then read
  // or overwrite them, which is safe as soon as the step that uses them is queued.
  void advance(Sequence& sequence);

  void clear(Sequence& sequence);

 private:
  int64_t first_page_in_window(int64_t position) const;
  std::span<const int32_t> tokens_of(const Sequence& sequence, int64_t page);

  PagePool& pool_;
  int64_t window_;
  std::vector<int32_t> tokens_;
};

}  // namespace opsmith::engine
