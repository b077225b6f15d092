// The elements that a stable sort would put at given ranks, found without sorting.
#pragma once

#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "axis.h"
#include "indices.h"
#include "machine.h"

namespace opferry::kernels {

// An integer that sorts as the value does. Both zeros are equal, and every NaN comes last.
template <class T>
auto sort_key(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    using Key = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    constexpr Key kLast = std::numeric_limits<Key>::max();
    Key bits;
    std::memcpy(&bits, &value, sizeof bits);
    return value != value ? kLast : bits < 0 ? -(bits & kLast) : bits;
  }
}

template <class Key>
class Selector {
 public:
  explicit Selector(size_t length) : keys(length), room_(2 * length) {}

  std::vector<Key> keys;

  // The position in `keys` of the element that has this rank.
  size_t position_of(size_t rank) {
    const Key* part = keys.data();
    Key *lower = room_.data(), *upper = lower + keys.size();
    for (size_t count = keys.size(), round = 0;; ++round) {
      const Key pivot = round < kLuckyRounds ? middle_of_three(part, count) : median(part, count);
      // Writes each key to both sides and keeps it on one, since a branch would be mispredicted.
      size_t below = 0, above = 0;
      for (size_t i = 0; i < count; ++i) {
        const Key key = part[i];
        lower[below] = upper[above] = key;
        below += key<pivot, above += key> pivot;
      }
      if (rank < below) {
        part = lower, count = below;
      } else if (rank >= count - above) {
        part = upper, rank -= count - above, count = above;
      } else {
        auto found = std::find(keys.begin(), keys.end(), pivot);
        for (; rank > below; --rank) found = std::find(found + 1, keys.end(), pivot);
        return found - keys.begin();
      }
    }
  }

 private:
  // After these, the input is one that defeats the quick choice of a pivot.
  static constexpr size_t kLuckyRounds = 48;

  static Key middle_of_three(const Key* part, size_t count) {
    const Key a = part[count / 6], b = part[count / 2], c = part[count * 5 / 6];
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  }

  static Key median(const Key* part, size_t count) {
    std::vector<Key> copy(part, part + count);
    std::nth_element(copy.begin(), copy.begin() + count / 2, copy.end());
    return copy[count / 2];
  }

  std::vector<Key> room_;
};

// Each series has `count` ranks. With `shared` they are the same, and else laid out as the results.
struct Ranks {
  const int64_t* data;
  size_t count;
  bool shared, propagate_nan;
};

template <class T>
void select_ranks(const Machine& machine, const Along& along, const T* x, const Ranks& ranks,
                  T* values, int64_t* indices) {
  const size_t length = along.length, inner = along.inner;
  if (!ranks.count) return;
  machine.for_ranges(along.outer * inner, kGrain / (length + 1), [&](size_t first, size_t last) {
    Selector<decltype(sort_key(T()))> selector(length);
    auto& keys = selector.keys;
    // For many ranks, one sort is cheaper.
    std::vector<size_t> sorted(ranks.count > 16 ? length : 0);
    for (size_t series = first; series < last; ++series) {
      const T* const given = x + along.start(series, length);
      int has_nan = 0;
      for (size_t i = 0; i < length; ++i) {
        const T value = given[i * inner];
        keys[i] = sort_key(value), has_nan |= value != value;
      }
      const bool only_nan = has_nan && ranks.propagate_nan;
      const size_t first_nan =
          only_nan ? std::max_element(keys.begin(), keys.end()) - keys.begin() : 0;
      std::iota(sorted.begin(), sorted.end(), 0);
      std::sort(sorted.begin(), sorted.end(),
                [&](size_t a, size_t b) { return keys[a] != keys[b] ? keys[a] < keys[b] : a < b; });
      for (size_t k = 0, at = along.start(series, ranks.count); k < ranks.count; ++k, at += inner) {
        const int64_t rank = ranks.data[ranks.shared ? k : at];
        if (size_t(rank) >= length) refuse_index("ranks", rank, length);
        const size_t index = only_nan         ? first_nan
                             : sorted.empty() ? selector.position_of(rank)
                                              : sorted[rank];
        values[at] = given[index * inner];
        indices[at] = int64_t(index);
      }
    }
  });
}

}  // namespace opferry::kernels
