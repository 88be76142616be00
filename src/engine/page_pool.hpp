// The KV cache's pages: who holds them, and which tokens they were filled from. It only keeps the books.
//
//   free --take--> in use --release--> cached, if published, else free
//                    ^                    |
//                    +---retain or take---+
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

namespace opsmith::engine {

using PageId = int32_t;

// Names everything before a page's first token. The pool gives a positive number to each page that is published, and
// never gives it again, so equal numbers mean equal contents. Negative ones are the caller's, to start a sequence with.
using PrefixId = int64_t;

class PagePool {
 public:
  // Gives memory to the pages below that count, or returns false.
  using Grow = std::function<bool(int64_t pages)>;
  using Hash = uint64_t (*)(PrefixId parent, std::span<const int32_t> tokens);

  struct Published {
    PageId page;
    PrefixId prefix;  // the parent of the page after it
  };

  // The hash only speeds the search: contents are compared in full.
  PagePool(int64_t page_size, int64_t limit, Grow grow, Hash hash = hash_contents);

  // Appends up to `count` pages, each with one reference: free ones, then the least recently used of the cached ones,
  // and only then new ones. So the pool is no larger than the most that were ever in use.
  void take(int64_t count, std::vector<PageId>& pages);
  void retain(PageId page);
  void release(PageId page);

  // Lets others find a full page. If an equal one is there already, the caller's reference moves to that one.
  Published publish(PageId page, PrefixId parent, std::span<const int32_t> tokens);
  std::optional<Published> find(PrefixId parent, std::span<const int32_t> tokens) const;

  // Keeps a page that is in use from being found again. Its holders keep it.
  void withdraw(PageId page);

  // How many `take` can be expected to give. Once memory has run out, that counts no new pages until the pool has
  // grown again or been empty.
  int64_t available() const { return (out_of_memory_ ? size() : limit_) - in_use(); }

  int64_t page_size() const { return page_size_; }
  int64_t size() const { return std::ssize(pages_); }
  int64_t cached() const { return std::ssize(lru_); }
  int64_t in_use() const { return size() - cached() - std::ssize(free_); }

 private:
  struct Page {
    int32_t references = 0;
    PrefixId prefix = 0;  // 0 unless published
    PrefixId parent = 0;
    std::vector<int32_t> tokens{};
    std::list<PageId>::iterator lru_entry{};
  };

  static uint64_t hash_contents(PrefixId parent, std::span<const int32_t> tokens);

  void grow_by(int64_t count);
  void evict(PageId page);

  int64_t page_size_;
  int64_t limit_;
  Grow grow_;
  Hash hash_;
  std::vector<Page> pages_;
  std::vector<PageId> free_;
  std::list<PageId> lru_;  // the cached pages, least recently used first
  std::unordered_multimap<uint64_t, PageId> published_;
  PrefixId last_prefix_ = 0;
  bool out_of_memory_ = false;
};

}  // namespace opsmith::engine
