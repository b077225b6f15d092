// A k-d tree of one cloud, shaped like torch-cluster's. These steps order the neighbours, so they
// are part of the file format:
// 1. A node with more than 10 points is split. The root's box encloses the cloud, and a coordinate
//    that is not finite counts as 0.
// 2. Among the sides of the box within 0.001% of the longest, the axis is the first along which the
//    points spread most. The cut is the middle of that side, moved into the points' range.
// 3. The points below the cut move to the front, and then those equal to it follow. Each time, the
//    first point out of place is exchanged with the last, and so on inwards.
// 4. The left child takes the points below the cut, and as many equal ones as bring it nearest to
//    half, rounded down. Each child takes its side of the box.
// 5. A search enters the left child first if the query is below the middle of the gap between the
//    children, and otherwise the right. It reads a leaf in order.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <vector>

#include "point_loops.h"

namespace opferry::kernels {

template <class T>
class KdTree {
 public:
  KdTree() = default;

  KdTree(const T* points, size_t count, size_t width)
      : order(count), points_(points), width_(width), box_width_((width + 3) / 4 * 4) {
    std::iota(order.begin(), order.end(), 0);
    std::vector<T> values(count);
    std::vector<uint32_t> misplaced(count + 2);
    nodes_.push_back({0, uint32_t(count), 0, 0, 0, 0});
    boxes_.resize(2 * box_width_);
    enclose(0);
    // Level by level. Until the end, a box is the node's share of the root's.
    for (size_t node = 0; node < nodes_.size(); ++depth) {
      for (const size_t end = nodes_.size(); node < end; ++node) {
        if (nodes_[node].last - nodes_[node].first > kLeafSize) {
          split(node, values.data(), misplaced.data());
        }
      }
    }
    leaves_.resize(count * width + kSlack);
    for (size_t node = nodes_.size(); node-- > 0;) {
      nodes_[node].children ? join(node) : fill_leaf(node);
    }
  }

  TreeView<T> view() const {
    return {width_, box_width_, nodes_.data(), boxes_.data(), leaves_.data()};
  }

  std::vector<uint32_t> order;  // The points, leaf after leaf.
  size_t depth = 0;

 private:
  static constexpr size_t kLeafSize = 10;

  // A point that is not finite is nobody's neighbour, but must still have a place.
  T coordinate(size_t position, size_t axis) const {
    const T value = points_[order[position] * width_ + axis];
    return std::isfinite(value) ? value : 0;
  }

  T* low(size_t node) { return &boxes_[2 * node * box_width_]; }
  T* high(size_t node) { return low(node) + box_width_; }

  // The least and greatest value of a coordinate in a node. Keeps the values, if given a place.
  std::pair<T, T> extent(size_t node, size_t axis, T* values = nullptr) const {
    const size_t first = nodes_[node].first, last = nodes_[node].last;
    T least = INFINITY, greatest = -INFINITY;
    for (size_t i = first; i < last; ++i) {
      const T value = coordinate(i, axis);
      least = value < least ? value : least;
      greatest = value > greatest ? value : greatest;
      if (values) values[i - first] = value;
    }
    return {least, greatest};
  }

  void enclose(size_t node) {
    for (size_t axis = 0; axis < width_; ++axis) {
      std::tie(low(node)[axis], high(node)[axis]) = extent(node, axis);
    }
  }

  // Among the longest sides of the box, the one along which the points spread most.
  size_t choose_axis(size_t node) {
    const auto side = [&](size_t axis) { return high(node)[axis] - low(node)[axis]; };
    T longest = 0, widest = -1;
    for (size_t axis = 0; axis < width_; ++axis) longest = std::max(longest, side(axis));
    const T threshold = (1 - T(0.00001)) * longest;
    size_t chosen = 0, candidates = 0;
    for (size_t axis = 0; axis < width_; ++axis) {
      if (side(axis) > threshold) chosen = axis, ++candidates;
    }
    for (size_t axis = 0; candidates > 1 && axis < width_; ++axis) {
      if (!(side(axis) > threshold)) continue;
      const auto [least, greatest] = extent(node, axis);
      if (greatest - least > widest) chosen = axis, widest = greatest - least;
    }
    return chosen;
  }

  // Brings the `size` values that belong in front there: the first that is out of place in the
  // front is exchanged with the last that is out of place behind it, and so on.
  template <class Belongs>
  static void partition(T* values, uint32_t* points, size_t count, size_t size, uint32_t* misplaced,
                        const Belongs& belongs) {
    uint32_t *const front = misplaced, *const back = misplaced + size + 1;
    size_t pairs = 0;
    for (size_t i = 0; i < size; ++i) front[pairs] = uint32_t(i), pairs += !belongs(values[i]);
    for (size_t i = count, k = 0; k < pairs;) back[k] = uint32_t(--i), k += belongs(values[i]);
    for (size_t k = 0; k < pairs; ++k) {
      std::swap(values[front[k]], values[back[k]]);
      std::swap(points[front[k]], points[back[k]]);
    }
  }

  void split(size_t node, T* values, uint32_t* misplaced) {
    const uint32_t first = nodes_[node].first, last = nodes_[node].last, count = last - first;
    const size_t axis = choose_axis(node);
    const auto [least, greatest] = extent(node, axis, values);
    const T cut = std::clamp((low(node)[axis] + high(node)[axis]) / 2, least, greatest);
    uint32_t below = 0, not_above = 0;
    for (size_t i = 0; i < count; ++i) below += values[i] < cut, not_above += values[i] <= cut;
    uint32_t* const points = &order[first];
    partition(values, points, count, below, misplaced, [cut](T value) { return value < cut; });
    if (not_above > below) {
      partition(values, points, count, not_above, misplaced,
                [cut](T value) { return value <= cut; });
    }

    const uint32_t middle = first + std::clamp(count / 2, below, not_above);
    const size_t left = nodes_.size(), right = left + 1;
    nodes_[node].children = uint32_t(left);
    nodes_[node].axis = uint32_t(axis);
    nodes_.push_back({first, middle, 0, 0, 0, 0});
    nodes_.push_back({middle, last, 0, 0, 0, 0});
    boxes_.resize(2 * box_width_ * nodes_.size());
    for (size_t child : {left, right}) std::copy_n(low(node), 2 * box_width_, low(child));
    high(left)[axis] = low(right)[axis] = cut;
  }

  void fill_leaf(size_t node) {
    enclose(node);
    const size_t first = nodes_[node].first, count = nodes_[node].last - first;
    for (size_t i = 0; i < count; ++i) {
      const T* point = points_ + order[first + i] * width_;
      for (size_t axis = 0; axis < width_; ++axis)
        leaves_[first * width_ + axis * count + i] = point[axis];
    }
  }

  void join(size_t node) {
    TreeNode<T>& own = nodes_[node];
    const size_t left = own.children, right = left + 1;
    for (size_t axis = 0; axis < width_; ++axis) {
      low(node)[axis] = std::min(low(left)[axis], low(right)[axis]);
      high(node)[axis] = std::max(high(left)[axis], high(right)[axis]);
    }
    own.left_high = high(left)[own.axis];
    own.right_low = low(right)[own.axis];
  }

  const T* points_ = nullptr;
  size_t width_ = 0, box_width_ = 0;
  std::vector<TreeNode<T>> nodes_;
  std::vector<T> boxes_, leaves_;
};

}  // namespace opferry::kernels
