// The inner loops on point clouds. points/path.cc compiles them once for each instruction set, so
// this header holds no code.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opferry::kernels {

// Buffers that a loop reads in whole vectors have room for this many more elements.
constexpr size_t kSlack = 32;

template <class T>
struct TreeNode {
  uint32_t first, last;  // Its points, as positions in the tree's order.
  uint32_t children;     // The first of two, or 0 for a leaf.
  uint32_t axis;
  T left_high, right_low;  // The gap between the children.
};

template <class T>
struct TreeView {
  size_t width, box_width;  // The second is rounded up to a multiple of 4.
  const TreeNode<T>* nodes;
  const T* boxes;   // For each node, the lowest and then the highest of each coordinate.
  const T* leaves;  // From first * width on, a leaf has one run of values for each coordinate.
};

// One query. The results are positions in the tree's order.
template <class T>
struct Search {
  const T* query;  // Padded with zeros to box_width.
  size_t count;    // At least 1.
  T limit;         // Squared distances must be below it.
  uint32_t* found;
  T* distances;
  uint32_t* stack;  // As deep as the tree.
};

enum class Norm { kOne, kTwo, kInfinity };

// A block of distances. `panels` holds the y in groups of `panel_width`, each transposed.
template <class T>
struct Pairs {
  Norm norm;
  size_t rows, columns, width;
  const T *x, *panels;
  // Null, or the same points around their mean, and their squared lengths.
  const T *centred_x, *centred_panels, *x_squares, *y_squares;
  T* output;
  size_t output_stride;
};

template <class T>
struct PointLoops {
  size_t panel_width;
  void (*distances)(const Pairs<T>& pairs);
  // Lowers `reach` to the squared distance from point `chosen`, and returns the farthest point.
  // `columns` has one run of `stride` values, a multiple of kSlack, for each coordinate.
  size_t (*farthest)(const T* columns, size_t width, size_t stride, size_t chosen, T* reach);
  // Both return the number of points found.
  size_t (*nearest)(const TreeView<T>& tree, const Search<T>& search);
  size_t (*within)(const TreeView<T>& tree, const Search<T>& search);
};

struct Points {
  PointLoops<float> float32;
  PointLoops<double> float64;
};

extern const Points portable_points, avx2_points;

}  // namespace opferry::kernels
