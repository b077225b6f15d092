// The distances between all pairs of two sets of points.
#pragma once

#include <vector>

#include "machine.h"

namespace opferry::kernels {

// x is [rows, width], y is [columns, width], and the output is [rows, columns].
template <class T>
void distances(const Machine& machine, Norm norm, const T* x, size_t rows, const T* y,
               size_t columns, size_t width, T* output) {
  const PointLoops<T>& loops = machine.point_loops<T>();
  const size_t panel = loops.panel_width, padded = (columns + panel - 1) / panel * panel;
  // With few coordinates or few points, a product saves less than it costs to prepare.
  const bool by_product = norm == Norm::kTwo && width > 8 && rows > 16;

  // Around their mean, points that share an offset do not cancel.
  std::vector<T> mean(by_product ? width : 0);
  for (size_t i = 0; by_product && i < columns; ++i) {
    for (size_t k = 0; k < width; ++k) mean[k] += y[i * width + k];
  }
  for (T& sum : mean) sum /= T(columns);
  const auto centre = [&](const T* point, T* target, size_t step) {
    double squares = 0;
    for (size_t k = 0; k < width; ++k) {
      const T value = target[k * step] = point[k] - mean[k];
      squares += double(value) * value;
    }
    return T(squares);
  };

  // A task takes as many y as stay in the cache, and enough x to pay for arranging them.
  const size_t span = std::max<size_t>(2 * kGrain / (width + 1) / panel, 1) * panel;
  const size_t spans = (padded + span - 1) / span, band = 1020, bands = (rows + band - 1) / band;
  machine.parallel_for(spans * bands, [&](size_t task) {
    const size_t first = task % spans * span, count = std::min(span, columns - first);
    const size_t top = task / spans * band, height = std::min(band, rows - top);
    const size_t room = std::min(span, padded - first);
    std::vector<T> panels(room * width), centred_panels, centred_x, x_squares, y_squares;
    if (by_product) {
      centred_panels.resize(room * width), y_squares.resize(room);
      centred_x.resize(height * width), x_squares.resize(height);
      for (size_t i = 0; i < height; ++i) {
        x_squares[i] = centre(x + (top + i) * width, &centred_x[i * width], 1);
      }
    }
    for (size_t start = 0; start < count; start += panel) {
      for (size_t i = start; i < std::min(start + panel, count); ++i) {
        const T* point = y + (first + i) * width;
        const size_t at = start * width + i - start;
        for (size_t k = 0; k < width; ++k) panels[at + k * panel] = point[k];
        if (by_product) y_squares[i] = centre(point, &centred_panels[at], panel);
      }
    }
    loops.distances({norm, height, count, width, x + top * width, panels.data(),
                     by_product ? centred_x.data() : nullptr, centred_panels.data(),
                     x_squares.data(), y_squares.data(), output + top * columns + first, columns});
  });
}

}  // namespace opferry::kernels
