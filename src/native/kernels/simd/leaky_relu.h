#pragma once

#include "vector.h"

namespace opferry::kernels {
namespace {

template <class T>
void leaky_relu(const T* x, T* y, size_t count, T alpha) {
  size_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) {
    const auto value = load<Vector<T>>(x + i);
    store(y + i, value < 0 ? value * alpha : value);
  }
  for (; i < count; ++i) y[i] = x[i] < 0 ? x[i] * alpha : x[i];
}

}  // namespace
}  // namespace opferry::kernels
