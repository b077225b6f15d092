// Running products, extremes and log-sums. Each series takes its values in order.
#pragma once

#include <cmath>
#include <limits>

#include "axis.h"
#include "machine.h"

namespace opferry::kernels {

// Calls step(state, place in the tensor, position on the axis), with a fresh State for each series.
// Several series go side by side, since each step waits for the one before it.
template <class State, class Step>
void scan(const Machine& machine, const Along& along, const Step& step) {
  const size_t length = along.length, inner = along.inner;
  if (!length || !inner) return;
  if (inner == 1) {
    constexpr size_t kRows = 4;
    const size_t grain = (kGrain / length / kRows + 1) * kRows;
    return machine.for_ranges(along.outer, grain, [=](size_t row, size_t last) {
      // Far apart, so that the processor sees four plain streams to prefetch.
      const size_t share = (last - row) / kRows, gap = share * length;
      for (size_t at = row * length, end = at + gap; at < end;) {
        State a, b, c, d;
        for (size_t i = 0; i < length; ++i, ++at) {
          step(a, at, i), step(b, at + gap, i);
          step(c, at + 2 * gap, i), step(d, at + 3 * gap, i);
        }
      }
      row += share * kRows;
      for (; row < last; ++row) {
        State state;
        for (size_t i = 0; i < length; ++i) step(state, row * length + i, i);
      }
    });
  }
  constexpr size_t kColumns = 256;
  const size_t strips = (inner + kColumns - 1) / kColumns,
               widest = std::min(inner, size_t{kColumns});
  machine.for_ranges(
      along.outer * strips, kGrain / length / widest, [=](size_t first, size_t last) {
        State states[kColumns];
        for (size_t strip = first; strip < last; ++strip) {
          const size_t column = strip % strips * kColumns, width = std::min(widest, inner - column);
          std::fill_n(states, width, State());
          for (size_t i = 0, at = strip / strips * length * inner + column; i < length;
               ++i, at += inner) {
            for (size_t k = 0; k < width; ++k) step(states[k], at + k, i);
          }
        }
      });
}

template <class T>
void running_product(const Machine& machine, const Along& along, const T* x, T* y) {
  // Integers wrap around, which only the unsigned may.
  using Wide = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
  struct State {
    Wide product = 1;
  };
  scan<State>(machine, along,
              [x, y](State& state, size_t at, size_t) { y[at] = T(state.product *= Wide(x[at])); });
}

// As in PyTorch, a tie takes over, and so does each NaN.
template <bool Largest, class T>
void running_extreme(const Machine& machine, const Along& along, const T* x, T* y,
                     int64_t* indices) {
  using Limits = std::numeric_limits<T>;
  struct State {
    T value = std::is_floating_point_v<T> ? (Largest ? -Limits::infinity() : Limits::infinity())
                                          : (Largest ? Limits::lowest() : Limits::max());
    int64_t index = 0;
  };
  scan<State>(machine, along, [=](State& state, size_t at, size_t position) {
    const T value = x[at];
    if (state.value == state.value || value != value) {
      // Without a branch, which would be mispredicted at each new extreme.
      const bool stays = Largest ? state.value > value : state.value < value;
      state.index = std::max(state.index, int64_t(position) & (int64_t(stays) - 1));
      state.value = (Largest ? state.value > value : state.value < value) ? state.value : value;
    }
    y[at] = state.value;
    indices[at] = state.index;
  });
}

template <class T>
void running_log_sum(const Machine& machine, const Along& along, const T* x, T* y) {
  // The sum is exp(peak) * (1 + rest).
  struct State {
    double peak = -INFINITY, rest = 0;
  };
  scan<State>(machine, along, [x, y](State& state, size_t at, size_t) {
    const double value = x[at];
    if (value > state.peak) {
      state = {value, (state.rest + 1) * std::exp(state.peak - value)};
    } else if (!std::isinf(value)) {
      state.rest += std::exp(value - state.peak);
    }
    // log is faster than log1p, and as good once there is a rest to speak of.
    y[at] = T(state.peak + (state.rest > 0.5 ? std::log(1 + state.rest) : std::log1p(state.rest)));
  });
}

}  // namespace opferry::kernels
