#include "engine/page_tables.hpp"

#include <algorithm>
#include <utility>

namespace opsmith::engine {
namespace {

int64_t pages_for(int64_t positions, int64_t page_size) { return (positions + page_size - 1) / page_size; }

}  // namespace

int64_t pages_needed(int64_t length, int64_t page_size, int64_t window) {
  // At worst, the window starts in a page's last slot.
  return pages_for(window > 0 && window < length ? std::min(length, window + page_size - 1) : length, page_size);
}

void PageTables::match_prefix(Sequence& sequence) {
  if (!sequence.root) return;
  sequence.prefix = *sequence.root;
  const int64_t most = (sequence.length() - 1) / pool_.page_size();
  for (int64_t page = 0; page < most; ++page) {
    const std::optional<PagePool::Published> hit = pool_.find(sequence.prefix, tokens_of(sequence, page));
    if (!hit) break;
    sequence.pages.push_back(hit->page);
    pool_.retain(hit->page);
    sequence.prefix = hit->prefix;
  }
  sequence.published_pages = std::ssize(sequence.pages);
  sequence.computed = sequence.published_pages * pool_.page_size();
  advance(sequence);
}

int64_t PageTables::missing(const Sequence& sequence) const {
  const int64_t held = std::ssize(sequence.pages) - sequence.released_pages;
  return pages_needed(sequence.length(), pool_.page_size(), window_) - held;
}

int64_t PageTables::extend(Sequence& sequence, int64_t count) {
  const int64_t lacking = pages_for(sequence.computed + count, pool_.page_size()) - std::ssize(sequence.pages);
  if (lacking > 0) pool_.take(lacking, sequence.pages);
  return std::min(count, std::ssize(sequence.pages) * pool_.page_size() - sequence.computed);
}

void PageTables::advance(Sequence& sequence) {
  // A page cannot be published while its last token is pending.
  const int64_t full = std::min(sequence.computed, sequence.known()) / pool_.page_size();
  for (int64_t& page = sequence.published_pages; sequence.root && page < full; ++page) {
    const PagePool::Published entry = pool_.publish(sequence.pages[page], sequence.prefix, tokens_of(sequence, page));
    sequence.pages[page] = entry.page;
    sequence.prefix = entry.prefix;
  }
  const int64_t first_kept = std::min(full, first_page_in_window(sequence.computed));
  for (int64_t& page = sequence.released_pages; page < first_kept; ++page) {
    pool_.release(std::exchange(sequence.pages[page], 0));
  }
}

void PageTables::clear(Sequence& sequence) {
  // From the end, so that the start, which more requests have in common, is evicted last.
  for (int64_t page = std::ssize(sequence.pages) - 1; page >= sequence.released_pages; --page) {
    pool_.release(sequence.pages[page]);
  }
  sequence.pages.clear();
  sequence.computed = sequence.released_pages = sequence.published_pages = 0;
}

int64_t PageTables::first_page_in_window(int64_t position) const {
  return window_ > 0 ? std::max<int64_t>(position + 1 - window_, 0) / pool_.page_size() : 0;
}

std::span<const int32_t> PageTables::tokens_of(const Sequence& sequence, int64_t page) {
  tokens_.resize(pool_.page_size());
  int64_t position = page * pool_.page_size();
  for (int32_t& token : tokens_) token = sequence.token(position++);
  return tokens_;
}

}  // namespace opsmith::engine
