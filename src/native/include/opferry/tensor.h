// Shapes and read-only views of tensors. Nothing here knows of ONNX Runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace opferry {

using Shape = std::vector<int64_t>;

// Dense and row-major. `data` may be null when `size` is 0.
template <class T>
struct Tensor {
  const T* data;
  Shape shape;
  size_t size;
};

inline std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t length : shape) text += (text.empty() ? "" : ", ") + std::to_string(length);
  return "[" + text + "]";
}

// Refuses a shape whose size in bytes could overflow. As in NumPy, a zero does not excuse the other
// lengths, so that every partial product is safe too.
inline size_t element_count(const Shape& shape) {
  constexpr int64_t kLimit = PTRDIFF_MAX / 16;
  int64_t count = 1;
  bool empty = false;
  for (int64_t length : shape) {
    if (length < 0) throw std::invalid_argument("shape " + to_string(shape) + " is negative");
    if (length > kLimit / count) {
      throw std::invalid_argument("the size of shape " + to_string(shape) + " overflows");
    }
    empty |= length == 0;
    count *= length ? length : 1;
  }
  return empty ? 0 : static_cast<size_t>(count);
}

// An axis from 0, given one that may count from the end.
inline size_t positive_axis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) {
    throw std::invalid_argument("axis " + std::to_string(axis) + " is out of range for rank " +
                                std::to_string(rank));
  }
  return static_cast<size_t>(axis < 0 ? axis + count : axis);
}

}  // namespace opferry
