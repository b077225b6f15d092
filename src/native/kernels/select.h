// Picking by index and by mask. A graph network does both once for each edge.
#pragma once

#include <algorithm>
#include <vector>

#include "indices.h"
#include "machine.h"

namespace opferry::kernels {

// x is [outer, length, width] and y is [outer, count, width].
template <class T>
void take(const Machine& machine, const T* x, size_t outer, size_t length, size_t width,
          const int64_t* indices, size_t count, T* y) {
  if (outer * width == 0) {
    for (size_t i = 0; i < count; ++i) checked_index("indices", indices[i], length);
    return;
  }
  machine.for_ranges(outer * count, kGrain / width, [=](size_t first, size_t last) {
    while (first < last) {
      const T* table = x + first / count * length * width;
      const int64_t* picks = indices + first % count;
      const size_t run = std::min(last - first, count - first % count);
      const auto row = [=](size_t i) { return checked_index("indices", picks[i], length); };
      T* target = y + first * width;
      if (width == 1) {
        for (size_t i = 0; i < run; ++i) target[i] = table[row(i)];
      } else {
        for (size_t i = 0; i < run; ++i) {
          std::copy_n(table + row(i) * width, width, target + i * width);
        }
      }
      first += run;
    }
  });
}

// Writes the positions of the bytes that are not 0 to allocate(their number).
template <class Allocate>
void nonzero(const Machine& machine, const unsigned char* mask, size_t size,
             const Allocate& allocate) {
  std::vector<size_t> before((size + kGrain - 1) / kGrain + 1);
  machine.for_ranges(size, kGrain, [&](size_t first, size_t last) {
    uint32_t found = 0;
    for (size_t i = first; i < last; ++i) found += mask[i] != 0;
    before[first / kGrain + 1] = found;
  });
  for (size_t i = 1; i < before.size(); ++i) before[i] += before[i - 1];

  int64_t* const positions = allocate(before.back());
  machine.for_ranges(size, kGrain, [&before, mask, positions](size_t first, size_t) {
    // Writes every position and moves on only past a hit, since a branch would be mispredicted.
    const size_t end = before[first / kGrain + 1];
    for (size_t next = before[first / kGrain], i = first; next < end; ++i) {
      positions[next] = int64_t(i);
      next += mask[i] != 0;
    }
  });
}

}  // namespace opferry::kernels
