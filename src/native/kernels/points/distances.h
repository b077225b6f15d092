// Distances between all pairs, a tile of registers at a time.
#pragma once

#include "../point_loops.h"
#include "../simd/vector.h"

namespace opferry::kernels {
namespace {

template <class T>
constexpr size_t kPanelWidth = 2 * kLanes<T>;

// sums[i][k] = step(sums[i][k], x, y), over all the coordinates of `Rows` points and one panel.
template <size_t Rows, class T, class Step>
OPFERRY_INLINE void accumulate(const T* x, const T* panel, size_t width, Vector<T> (&sums)[Rows][2],
                               const Step& step) {
  using V = Vector<T>;
  OPFERRY_UNROLL
  for (size_t i = 0; i < Rows; ++i) sums[i][0] = sums[i][1] = V{};
  for (const T* end = x + width; x != end; ++x, panel += kPanelWidth<T>) {
    const V first = load<V>(panel), second = load<V>(panel + kLanes<T>);
    OPFERRY_UNROLL
    for (size_t i = 0; i < Rows; ++i) {
      const V own = splat<V>(x[i * width]);
      sums[i][0] = step(sums[i][0], own, first);
      sums[i][1] = step(sums[i][1], own, second);
    }
  }
}

template <Norm Kind, class V>
OPFERRY_INLINE V add_gap(V sum, V x, V y) {
  const V gap = x - y, size = gap > -gap ? gap : -gap;
  if constexpr (Kind == Norm::kTwo) return multiply_add(gap, gap, sum);
  else if constexpr (Kind == Norm::kOne) return sum + size;
  else return size > sum ? size : sum;  // As in PyTorch, this skips a NaN.
}

template <Norm Kind, size_t Rows, class T>
OPFERRY_INLINE void distance_tile(const Pairs<T>& p, size_t row, size_t column) {
  using V = Vector<T>;
  const size_t x_at = row * p.width, panel_at = column * p.width;
  // |x|^2 + |y|^2 - 2 x.y takes half the work, but cancels for points that are close.
  const auto trusted = [&](V squares, size_t i, size_t k) {
    return squares * 16 > load<V>(p.y_squares + column + k * kLanes<T>) + p.x_squares[row + i];
  };
  const bool by_product = Kind == Norm::kTwo && p.centred_x;
  V results[Rows][2];
  auto all_trusted = V{} == V{};
  if (by_product) {
    accumulate(p.centred_x + x_at, p.centred_panels + panel_at, p.width, results,
               [](V sum, V x, V y) { return multiply_add(x, y, sum); });
    OPFERRY_UNROLL
    for (size_t i = 0; i < Rows; ++i) {
      OPFERRY_UNROLL
      for (size_t k = 0; k < 2; ++k) {
        const V both = load<V>(p.y_squares + column + k * kLanes<T>) + p.x_squares[row + i];
        results[i][k] = multiply_add(results[i][k], splat<V>(T(-2)), both);
        all_trusted &= trusted(results[i][k], i, k);
      }
    }
  }
  if (!by_product || lane_bits(~all_trusted)) {
    V direct[Rows][2];
    accumulate(p.x + x_at, p.panels + panel_at, p.width, direct, add_gap<Kind, V>);
    OPFERRY_UNROLL
    for (size_t i = 0; i < Rows; ++i) {
      OPFERRY_UNROLL
      for (size_t k = 0; k < 2; ++k) {
        if (!by_product) results[i][k] = direct[i][k];
        else results[i][k] = trusted(results[i][k], i, k) ? results[i][k] : direct[i][k];
      }
    }
  }
  const size_t rest = p.columns - column;
  const bool whole = rest >= kPanelWidth<T>;
  T spare[Rows][kPanelWidth<T>];
  T* const output = p.output + row * p.output_stride + column;
  OPFERRY_UNROLL
  for (size_t i = 0; i < Rows; ++i) {
    T* const target = whole ? output + i * p.output_stride : spare[i];
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(target) + 128), 1);
    OPFERRY_UNROLL
    for (size_t k = 0; k < 2; ++k) {
      store(target + k * kLanes<T>,
            Kind == Norm::kTwo ? square_root(results[i][k]) : results[i][k]);
    }
  }
  for (size_t i = 0; !whole && i < Rows; ++i) {
    std::memcpy(output + i * p.output_stride, spare[i], rest * sizeof(T));
  }
}

template <Norm Kind, size_t Rows, class T>
void distance_rows(const Pairs<T> p, size_t row = 0) {
  for (; row + Rows <= p.rows; row += Rows) {
    for (size_t column = 0; column < p.columns; column += kPanelWidth<T>) {
      distance_tile<Kind, Rows>(p, row, column);
    }
  }
  if constexpr (Rows > 1) distance_rows<Kind, 1>(p, row);
}

template <class T>
void distances(const Pairs<T>& pairs) {
  switch (pairs.norm) {
    case Norm::kOne: return distance_rows<Norm::kOne, 3>(pairs);
    case Norm::kTwo: return distance_rows<Norm::kTwo, 6>(pairs);
    case Norm::kInfinity: return distance_rows<Norm::kInfinity, 3>(pairs);
  }
}

}  // namespace
}  // namespace opferry::kernels
