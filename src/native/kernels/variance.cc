// The data is cut into blocks along the last run of reduced axes. Each block is summed in double
// around its own first value, so an offset cancels exactly and an outlier spoils at most one
// block's shift. The blocks of a result are then merged in a fixed order.
#include "variance.h"

#include <cmath>
#include <limits>

namespace opferry::kernels {
namespace {

constexpr size_t kTile = 1024;  // Series summed together: their sums stay in the L1 cache.
constexpr size_t kBlockElements = 1 << 16, kMinBlockRows = 256;

// The tensor as [outer, length, inner], where `length` is the last run of reduced axes.
struct Layout {
  size_t outer = 1, length = 1, inner = 1, block_length, blocks;
  // Result k merges the outer positions kept[k] + merged[j] for every j. Empty when `outer` holds
  // no reduced axis.
  std::vector<size_t> kept, merged;

  Layout(const Shape& shape, const std::vector<bool>& reduced) {
    size_t axis = shape.size();
    const auto next_is = [&](bool wanted) {
      return axis > 0 && (shape[axis - 1] == 1 || reduced[axis - 1] == wanted);
    };
    while (next_is(false)) inner *= shape[--axis];
    while (next_is(true)) length *= shape[--axis];
    block_length = std::max(kMinBlockRows, kBlockElements / inner);
    blocks = (length + block_length - 1) / block_length;

    bool plain = true;
    for (size_t i = 0; i < axis; ++i) plain &= !reduced[i] || shape[i] == 1;
    if (!plain) kept = merged = {0};
    for (; axis > 0; outer *= shape[--axis]) {
      if (plain) continue;
      std::vector<size_t>& offsets = reduced[axis - 1] ? merged : kept;
      const size_t count = offsets.size();
      for (int64_t step = 1; step < shape[axis - 1]; ++step) {
        for (size_t i = 0; i < count; ++i) offsets.push_back(offsets[i] + step * outer);
      }
    }
  }

  size_t rows_of(size_t block) const {
    return std::min(block_length, length - block * block_length);
  }
};

bool finite(double value) { return value - value == 0; }

// The sum of squared distances from the mean: NaN if a value is not finite, and infinite if only
// the squares overflow.
double spread(double sum, double squares, double per_value) {
  const double excess = std::min(sum * (sum * per_value), std::numeric_limits<double>::max());
  return std::max(squares - excess + (sum - sum), 0.0);
}

// Fills `sums` for `count` series of `length` values: rows if `inner` is 1, and otherwise columns.
// Rows lie `row_stride` apart.
template <class T>
void sum_series(const Loops<T>& loops, const T* x, size_t count, size_t length, size_t inner,
                size_t row_stride, Sums sums) {
  const auto pass = [&] {
    if (inner == 1) return loops.sum_rows(x, count, length, row_stride, sums);
    // Narrow rows are folded side by side, to fill the vectors.
    const size_t fold = inner <= kTile / 16 && length >= 128 ? (inner < 8 ? 64 : 16) : 1;
    const size_t width = fold * count, folded = length / fold;
    for (size_t c = count; c < width; ++c) sums.shift[c] = sums.shift[c - count];
    std::fill_n(sums.sum, width, 0.0);
    std::fill_n(sums.squares, width, 0.0);
    loops.sum_columns(x, folded, width, fold * inner, sums);
    if (length % fold) loops.sum_columns(x + folded * width, length % fold, count, inner, sums);
    for (size_t c = width; c-- > count;) {
      sums.sum[c - count] += sums.sum[c];
      sums.squares[c - count] += sums.squares[c];
    }
  };
  for (size_t i = 0; i < count; ++i) {
    const double first = x[inner == 1 ? i * row_stride : i];
    sums.shift[i] = finite(first) ? first : 0;
  }
  pass();
  if constexpr (std::is_same_v<T, double>) {
    // Doubles leave no spare digits for a poor shift, so go again around the mean.
    for (size_t i = 0; i < count; ++i) {
      if (finite(sums.sum[i])) sums.shift[i] += sums.sum[i] / length;
    }
    pass();
  }
}

// Calls sink(first series, count, sums) for every tile, with series in [outer, block, inner] order,
// except that the block comes first when `inner` is 1.
template <class T, class Sink>
void sum_blocks(const Machine& machine, const T* x, const Layout& layout, const Sink& sink) {
  const size_t outer = layout.outer, inner = layout.inner, length = layout.length;
  const size_t block_length = std::min(length, layout.block_length);
  // A tile is several rows of one block, or several columns.
  const size_t across = inner == 1 ? outer : inner, slabs = inner == 1 ? 1 : outer;
  const size_t tile = inner == 1 ? std::clamp<size_t>(kGrain / block_length, 1, kTile) : kTile;
  const size_t tiles = (across + tile - 1) / tile;
  const size_t grain = kGrain / (std::min(tile, across) * block_length);
  machine.for_ranges(slabs * layout.blocks * tiles, grain, [&](size_t first, size_t last) {
    alignas(64) double shift[kTile], sum[kTile], squares[kTile];
    const Sums sums{shift, sum, squares};
    for (size_t i = first; i < last; ++i) {
      const size_t begin = i % tiles * tile, count = std::min(tile, across - begin);
      const size_t block = i / tiles % layout.blocks, slab = i / tiles / layout.blocks;
      const T* corner = x + (slab * length + block * block_length) * inner +
                        (inner == 1 ? begin * length : begin);
      sum_series(machine.loops<T>(), corner, count, layout.rows_of(block), inner, length, sums);
      sink(i / tiles * across + begin, count, sums);
    }
  });
}

}  // namespace

std::vector<bool> reduced_axes(const std::vector<int64_t>& axes, size_t rank) {
  std::vector<bool> reduced(rank, axes.empty());
  for (int64_t axis : axes) {
    const size_t index = positive_axis(axis, rank);
    if (reduced[index]) throw std::invalid_argument("axes " + to_string(axes) + " repeat an axis");
    reduced[index] = true;
  }
  return reduced;
}

Shape reduced_shape(const Shape& shape, const std::vector<bool>& reduced, bool keepdims) {
  Shape result;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (keepdims || !reduced[i]) result.push_back(reduced[i] ? 1 : shape[i]);
  }
  return result;
}

template <class T>
void variance(const Machine& machine, const Tensor<T>& x, const std::vector<bool>& reduced,
              double correction, bool root, double empty, T* result, T* mean) {
  const size_t results = element_count(reduced_shape(x.shape, reduced, false));
  if (x.size == 0) {
    std::fill_n(result, results, T(empty));
    if (mean) std::fill_n(mean, results, std::numeric_limits<T>::quiet_NaN());
    return;
  }
  const size_t values = x.size / results;
  const double per_value = 1.0 / values, per_freedom = 1 / std::max(values - correction, 0.0);
  const auto finish = [=](double squares) {
    return T(root ? std::sqrt(squares * per_freedom) : squares * per_freedom);
  };

  const Layout layout(x.shape, reduced);
  if (layout.blocks == 1 && layout.merged.empty()) {
    return sum_blocks(machine, x.data, layout, [=](size_t first, size_t count, Sums sums) {
      for (size_t i = 0; i < count; ++i) {
        result[first + i] = finish(spread(sums.sum[i], sums.squares[i], per_value));
      }
      for (size_t i = 0; mean && i < count; ++i) {
        mean[first + i] = T(sums.shift[i] + sums.sum[i] * per_value);
      }
    });
  }

  struct Part {
    double shift, sum, squares;
  };
  const size_t inner = layout.inner, blocks = layout.blocks;
  std::vector<Part> parts(layout.outer * blocks * inner);
  sum_blocks(machine, x.data, layout, [&](size_t first, size_t count, Sums sums) {
    for (size_t i = 0; i < count; ++i) {
      parts[first + i] = {sums.shift[i], sums.sum[i], sums.squares[i]};
    }
  });

  const std::vector<size_t> merged = layout.merged.empty() ? std::vector<size_t>{0} : layout.merged;
  const size_t outer_stride = inner == 1 ? 1 : blocks * inner;
  const size_t block_stride = inner == 1 ? layout.outer : inner;
  machine.for_ranges(results, kGrain / (merged.size() * blocks), [&](size_t first, size_t last) {
    for (size_t i = first; i < last; ++i) {
      const size_t position = layout.kept.empty() ? i / inner : layout.kept[i / inner];
      const Part* origin = &parts[position * outer_stride + i % inner];
      const auto for_parts = [&](const auto& visit) {
        for (size_t offset : merged) {
          for (size_t block = 0; block < blocks; ++block) {
            const Part& part = origin[offset * outer_stride + block * block_stride];
            visit(part, double(layout.rows_of(block)));
          }
        }
      };
      // Means are held relative to one shift, so that the offset never takes up digits.
      double sum = 0, squares = 0;
      for_parts([&](const Part& part, double count) {
        sum += (part.shift - origin->shift) * count + part.sum;
      });
      const double centre = sum * per_value;
      for_parts([&](const Part& part, double count) {
        const double per_row = 1 / count;
        const double distance = (part.shift - origin->shift) + part.sum * per_row - centre;
        squares += spread(part.sum, part.squares, per_row) + count * distance * distance;
      });
      result[i] = finish(squares);
      if (mean) mean[i] = T(origin->shift + centre);
    }
  });
}

template void variance(const Machine&, const Tensor<float>&, const std::vector<bool>&, double, bool,
                       double, float*, float*);
template void variance(const Machine&, const Tensor<double>&, const std::vector<bool>&, double,
                       bool, double, double*, double*);

}  // namespace opferry::kernels
