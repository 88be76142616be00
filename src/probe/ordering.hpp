#pragma once

#include <algorithm>

namespace opsmith {

// A stable sort for short lists. libstdc++ 12's own calls a deprecated function, of which clang warns.
template <class Iterator, class Before>
void sort_stably(Iterator first, Iterator last, Before comes_before) {
  for (Iterator next = first; next != last; ++next) {
    std::rotate(std::upper_bound(first, next, *next, comes_before), next, next + 1);
  }
}

}  // namespace opsmith
