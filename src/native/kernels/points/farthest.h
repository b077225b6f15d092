#pragma once

#include "../point_loops.h"
#include "../simd/vector.h"

namespace opferry::kernels {
namespace {

// A NaN stays, and counts as infinitely far, as it does in PyTorch's min and argmax.
template <class T>
size_t farthest(const T* columns, size_t width, size_t stride, size_t chosen, T* reach) {
  using V = Vector<T>;
  constexpr size_t kCount = 4;
  const V infinity = splat<V>(T(__builtin_inf()));
  V peaks[kCount] = {};
  for (size_t i = 0; i < stride; i += kCount * kLanes<T>) {
    V sums[kCount] = {};
    for (const T *column = columns, *end = columns + width * stride; column != end;
         column += stride) {
      OPFERRY_UNROLL
      for (size_t k = 0; k < kCount; ++k) {
        const V gap = load<V>(column + i + k * kLanes<T>) - column[chosen];
        sums[k] += gap * gap;
      }
    }
    OPFERRY_UNROLL
    for (size_t k = 0; k < kCount; ++k) {
      const V old = load<V>(reach + i + k * kLanes<T>);
      const V least = old != old ? old : old < sums[k] ? old : sums[k];
      store(reach + i + k * kLanes<T>, least);
      const V key = least < infinity ? least : infinity;
      peaks[k] = key > peaks[k] ? key : peaks[k];
    }
  }
  T peak = 0;
  for (const V& vector : peaks) {
    for (size_t k = 0; k < kLanes<T>; ++k) peak = vector[k] > peak ? vector[k] : peak;
  }
  for (size_t i = 0; i < stride; i += kLanes<T>) {
    const uint32_t hits = lane_bits(~(load<V>(reach + i) < peak));
    if (hits) return i + __builtin_ctz(hits);
  }
  return 0;
}

}  // namespace
}  // namespace opferry::kernels
