#pragma once

#include "indices.h"
#include "machine.h"
#include "scatter_layout.h"

namespace opferry::kernels {

// The buffers of a scatter, whose shapes a ScatterLayout has checked.
template <class T>
struct Scatter {
  Reduction reduction;
  const T* data;
  size_t data_size;
  const int64_t* indices;
  const T* updates;
  const int64_t* rows;  // May be null, as may `weights` and `start`.
  const T* weights;
  const T* start;
  T* output;
  int64_t* arg;  // Only for kArgMax and kArgMin.
};

// For float, double, int32_t and int64_t. Each cell takes its messages in their order.
template <class T>
void scatter(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s);

// The two ways to do it. The first takes any layout. The second is for float and double rows that
// share an index, with fewer than 2^31 nodes, rows and messages.
template <class T>
void scatter_cells(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s);
template <class T>
void scatter_rows(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s);

// The result when no message arrives.
template <class T>
void copy_data(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s) {
  machine.for_ranges(s.data_size, 4 * kGrain, [&](size_t first, size_t last) {
    std::copy(s.data + first, s.data + last, s.output + first);
    if (s.arg) std::fill(s.arg + first, s.arg + last, int64_t(layout.message_count));
  });
}

template <class T>
void scatter(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s) {
  if (layout.size == 0) return copy_data(machine, layout, s);
  if constexpr (std::is_floating_point_v<T>) {
    if (layout.shares_index && layout.width * sizeof(T) >= kMinRowBytes &&
        std::max({layout.node_count, layout.row_count, layout.message_count}) < INT32_MAX) {
      return scatter_rows(machine, layout, s);
    }
  }
  scatter_cells(machine, layout, s);
}

}  // namespace opferry::kernels
