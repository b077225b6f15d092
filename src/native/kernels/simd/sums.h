// Sums of shifted values and of their squares, in double: the one pass over the data of a variance.
#pragma once

#include "../simd.h"
#include "vector.h"

namespace opferry::kernels {
namespace {

// Sums a row with `Chains` independent accumulators, and returns how many values that covered.
template <size_t Chains, class T>
OPFERRY_INLINE size_t sum_vectors(const T* x, size_t width, double shift, Doubles& sum,
                                  Doubles& squares) {
  constexpr size_t kStep = Chains * kLanes<double>;
  if (width < kStep) return 0;
  Doubles sums[Chains] = {sum}, products[Chains] = {squares};
  size_t i = 0;
  for (; i + kStep <= width; i += kStep) {
    OPFERRY_UNROLL
    for (size_t k = 0; k < Chains; ++k) {
      const Doubles d = load_doubles(x + i + k * kLanes<double>) - shift;
      sums[k] += d;
      products[k] = multiply_add(d, d, products[k]);
    }
  }
  sum = sums[0];
  squares = products[0];
  OPFERRY_UNROLL
  for (size_t k = 1; k < Chains; ++k) {
    sum += sums[k];
    squares += products[k];
  }
  return i;
}

template <class T>
void sum_rows(const T* x, size_t rows, size_t width, size_t stride, Sums sums) {
  for (size_t r = 0; r < rows; ++r) {
    const T* row = x + r * stride;
    const double shift = sums.shift[r];
    double sum = 0, squares = 0;
    size_t i = 0;
    if (width >= kLanes<double>) {
      Doubles vector_sum{}, vector_squares{};
      // Short rows overlap with each other instead.
      if (width >= 128) i = sum_vectors<4>(row, width, shift, vector_sum, vector_squares);
      i += sum_vectors<1>(row + i, width - i, shift, vector_sum, vector_squares);
      sum = add_lanes(vector_sum);
      squares = add_lanes(vector_squares);
    }
    for (; i < width; ++i) {
      const double d = row[i] - shift;
      sum += d;
      squares += d * d;
    }
    sums.sum[r] = sum;
    sums.squares[r] = squares;
  }
}

template <size_t Rows, class T>
OPFERRY_INLINE void sum_band(const T* x, size_t width, size_t stride, Sums sums) {
  const size_t ahead = Rows * stride * sizeof(T);
  size_t c = 0;
  for (; c + kLanes<double> <= width; c += kLanes<double>) {
    const Doubles shift = load_doubles(sums.shift + c);
    Doubles sum = load_doubles(sums.sum + c), squares = load_doubles(sums.squares + c);
    OPFERRY_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      // The rows of a tile are too short for the processor to fetch the next ones unasked.
      __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(x + r * stride + c) + ahead));
      const Doubles d = load_doubles(x + r * stride + c) - shift;
      sum += d;
      squares = multiply_add(d, d, squares);
    }
    store(sums.sum + c, sum);
    store(sums.squares + c, squares);
  }
  for (; c < width; ++c) {
    double sum = 0, squares = 0;
    OPFERRY_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      const double d = x[r * stride + c] - sums.shift[c];
      sum += d;
      squares += d * d;
    }
    sums.sum[c] += sum;
    sums.squares[c] += squares;
  }
}

template <class T>
void sum_columns(const T* x, size_t rows, size_t width, size_t stride, Sums sums) {
  constexpr size_t kBand = 4;  // Rows for each load and store of the sums.
  size_t r = 0;
  for (; r + kBand <= rows; r += kBand) sum_band<kBand>(x + r * stride, width, stride, sums);
  for (; r < rows; ++r) sum_band<1>(x + r * stride, width, stride, sums);
}

}  // namespace
}  // namespace opferry::kernels
