// Checks the shapes of a scatter, and turns them into offsets.
#pragma once

#include <opferry/tensor.h>

#include <optional>
#include <vector>

namespace opferry::kernels {

struct ScatterShapes {
  int64_t axis;
  bool crop;  // Whether messages beyond the indices are ignored.
  Shape data, indices, updates;
  std::optional<Shape> expand_to, rows, weights;
};

// A position, or a step, in each of the four tensors.
struct Offsets {
  size_t output = 0, index = 0, update = 0, weight = 0;

  Offsets operator+(const Offsets& other) const {
    return {output + other.output, index + other.index, update + other.update,
            weight + other.weight};
  }
};

// The messages as [outer, message_count, inner, width]. Along `width`, the index and the weight are
// constant and the updates and the output are contiguous.
struct ScatterLayout {
  explicit ScatterLayout(const ScatterShapes& shapes);

  size_t node_count, message_count, row_count;  // Lengths of the data, the messages, the updates.
  size_t size;                                  // Elements in all the messages.
  std::vector<Offsets> outer, inner;            // Empty if `size` is 0.
  size_t width = 1;
  Offsets step;              // Along the axis.
  size_t rows_step = 1;      // 0 when one row is broadcast against many weights.
  bool covers_data = true;   // False when the messages are narrower than the data.
  bool shares_index = true;  // Whether every inner position has the same index.
};

}  // namespace opferry::kernels
