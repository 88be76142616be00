#include "engine/page_pool.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

namespace opsmith::engine {

PagePool::PagePool(int64_t page_size, int64_t limit, Grow grow, Hash hash)
    : page_size_(page_size), limit_(limit), grow_(std::move(grow)), hash_(hash) {}

void PagePool::take(int64_t count, std::vector<PageId>& pages) {
  grow_by(std::min(in_use() + count, limit_) - size());
  while (std::ssize(free_) < count && !lru_.empty()) evict(lru_.front());
  for (; count > 0 && !free_.empty(); --count) {
    pages.push_back(free_.back());
    pages_[free_.back()].references = 1;
    free_.pop_back();
  }
}

void PagePool::retain(PageId page) {
  if (pages_[page].references++ == 0) lru_.erase(pages_[page].lru_entry);
}

void PagePool::release(PageId page) {
  Page& entry = pages_[page];
  if (--entry.references > 0) return;
  if (entry.prefix != 0) {
    entry.lru_entry = lru_.insert(lru_.end(), page);
  } else {
    free_.push_back(page);
  }
  if (in_use() == 0) out_of_memory_ = false;
}

PagePool::Published PagePool::publish(PageId page, PrefixId parent, std::span<const int32_t> tokens) {
  if (const std::optional<Published> equal = find(parent, tokens)) {
    retain(equal->page);
    release(page);
    return *equal;
  }
  Page& entry = pages_[page];
  entry.parent = parent;
  entry.tokens.assign(tokens.begin(), tokens.end());
  published_.emplace(hash_(parent, tokens), page);
  entry.prefix = ++last_prefix_;
  return {page, entry.prefix};
}

std::optional<PagePool::Published> PagePool::find(PrefixId parent, std::span<const int32_t> tokens) const {
  for (auto [candidate, end] = published_.equal_range(hash_(parent, tokens)); candidate != end; ++candidate) {
    const Page& entry = pages_[candidate->second];
    if (entry.parent == parent && std::ranges::equal(entry.tokens, tokens)) {
      return Published{candidate->second, entry.prefix};
    }
  }
  return std::nullopt;
}

void PagePool::withdraw(PageId page) {
  Page& entry = pages_[page];
  if (entry.prefix == 0) return;
  const auto [first, end] = published_.equal_range(hash_(entry.parent, entry.tokens));
  published_.erase(std::find_if(first, end, [&](const auto& item) { return item.second == page; }));
  entry.prefix = 0;
}

uint64_t PagePool::hash_contents(PrefixId parent, std::span<const int32_t> tokens) {
  const std::string_view bytes(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes());
  return std::hash<std::string_view>{}(bytes) + static_cast<uint64_t>(parent);
}

// Settles for fewer if memory is short.
void PagePool::grow_by(int64_t count) {
  if (count <= 0) return;
  const int64_t wanted = count;
  while (count > 0 && !grow_(size() + count)) count /= 2;
  out_of_memory_ = count < wanted;
  const int64_t first = size();
  pages_.resize(first + count);
  for (int64_t page = size() - 1; page >= first; --page) free_.push_back(static_cast<PageId>(page));
}

void PagePool::evict(PageId page) {
  withdraw(page);
  lru_.erase(pages_[page].lru_entry);
  free_.push_back(page);
}

}  // namespace opsmith::engine
