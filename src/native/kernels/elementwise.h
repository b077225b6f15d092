#pragma once

#include <cmath>
#include <type_traits>

#include "machine.h"

namespace opferry::kernels {

template <class T>
void log(const Machine& machine, const T* x, T* y, size_t count) {
  machine.for_ranges(count, kGrain, [&](size_t first, size_t last) {
    if constexpr (std::is_same_v<T, float>) {
      machine.simd.log(x + first, y + first, last - first);
    } else {
      for (size_t i = first; i < last; ++i) y[i] = std::log(x[i]);
    }
  });
}

template <class T>
void leaky_relu(const Machine& machine, const T* x, T* y, size_t count, T alpha) {
  machine.for_ranges(count, 2 * kGrain, [&](size_t first, size_t last) {
    machine.loops<T>().leaky_relu(x + first, y + first, last - first, alpha);
  });
}

}  // namespace opferry::kernels
