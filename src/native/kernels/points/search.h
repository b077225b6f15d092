// Searches a k-d tree, the nearer child first. ../kd_tree.h specifies the order.
#pragma once

#include <utility>

#include "../point_loops.h"
#include "../simd/vector.h"

namespace opferry::kernels {
namespace {

// A lower bound on the squared distance to a node's points, with room for the rounding of both.
template <class T>
OPFERRY_INLINE T distance_to_box(const TreeView<T>& tree, size_t node, const T* query) {
  using V = Vector<T, 16>;
  constexpr size_t kCount = 16 / sizeof(T);
  const T *low = tree.boxes + 2 * node * tree.box_width, *high = low + tree.box_width;
  V sum{};
  // In many dimensions boxes exclude little, and the first few coordinates cost little.
  for (size_t i = 0; i < tree.box_width && i < 16; i += kCount) {
    const V q = load<V>(query + i), below = load<V>(low + i) - q, above = q - load<V>(high + i);
    V gap = below > above ? below : above;
    gap = gap > 0 ? gap : 0;
    sum += gap * gap;
  }
  if constexpr (kCount == 2) return (sum[0] + sum[1]) * T(0.9999);
  else return ((sum[0] + sum[2]) + (sum[1] + sum[3])) * T(0.9999);
}

// The order of the sum decides which distances are equal, and so is part of the format.
template <class T>
OPFERRY_INLINE Vector<T> distances_in_leaf(const T* values, size_t count, size_t width,
                                           const T* query) {
  const auto square = [&](size_t i) {
    const Vector<T> gap = load<Vector<T>>(values + i * count) - query[i];
    return gap * gap;
  };
  if (width == 3) return square(0) + square(1) + square(2);
  Vector<T> sum{};
  size_t i = 0;
  for (; i + 4 <= width; i += 4) sum += square(i) + square(i + 1) + square(i + 2) + square(i + 3);
  for (; i < width; ++i) sum += square(i);
  return sum;
}

// Calls take(position, distance) on the points below `limit`, which it may lower.
template <class T, class Take>
OPFERRY_INLINE void visit(const TreeView<T> tree, const Search<T>& search, const T& limit,
                          const Take& take) {
  const T* const query = search.query;
  uint32_t* top = search.stack;
  for (*top++ = 0; top != search.stack;) {
    const uint32_t start = *--top;
    if (!(distance_to_box(tree, start, query) < limit)) continue;
    const TreeNode<T>* node = tree.nodes + start;
    while (node->children) {
      const T value = query[node->axis];
      const bool left = (value - node->left_high) + (value - node->right_low) < 0;
      *top++ = node->children + left;
      node = tree.nodes + node->children + !left;
    }
    const size_t count = node->last - node->first;
    const T* const values = tree.leaves + node->first * tree.width;
    T distances[kSlack];
    uint32_t hits = 0;
    for (size_t i = 0; i < count; i += kLanes<T>) {
      const Vector<T> some = distances_in_leaf(values + i, count, tree.width, query);
      store(distances + i, some);
      hits |= lane_bits(some < limit) << i;
    }
    for (hits &= (1u << count) - 1; hits; hits &= hits - 1) {
      const uint32_t i = __builtin_ctz(hits);
      take(node->first + i, distances[i]);
    }
  }
}

// The last lane of `before`, then all but the last of `own`.
template <class V, size_t... Lane>
OPFERRY_INLINE V shifted_in(V before, V own, std::index_sequence<Lane...>) {
  constexpr size_t kLast = sizeof...(Lane) - 1;
#if defined(__clang__)
  return __builtin_shufflevector(before, own, (kLast + Lane)...);
#else
  return __builtin_shuffle(before, own, decltype(own < own){kLast + Lane...});
#endif
}

template <class T>
size_t nearest(const TreeView<T>& tree, const Search<T>& search) {
  using V = Vector<T>;
  using Positions = Vector<uint32_t, 4 * kLanes<T>>;
  constexpr auto kEach = std::make_index_sequence<kLanes<T>>();
  const size_t count = search.count;
  T* const distances = search.distances;
  uint32_t* const found = search.found;
  for (size_t i = 0; i < count; i += kLanes<T>) store(distances + i, splat<V>(search.limit));
  T limit = search.limit;
  // An insertion into the sorted list moves every entry or keeps it, with no branch to mispredict.
  visit(tree, search, limit, [&](uint32_t position, T distance) __attribute__((always_inline)) {
    const V newcomer = splat<V>(distance);
    V previous{};
    Positions previous_places{};
    for (size_t i = 0; i < count; i += kLanes<T>) {
      const V own = load<V>(distances + i), before = shifted_in(previous, own, kEach);
      const Positions places = load<Positions>(found + i);
      const auto stays = __builtin_convertvector(own <= newcomer, Positions);
      const auto moves = __builtin_convertvector(before > newcomer, Positions);
      const Positions entering =
          (moves & shifted_in(previous_places, places, kEach)) | (~moves & position);
      const V other = before > newcomer ? before : newcomer;
      store(distances + i, own < other ? own : other);
      store(found + i, (stays & places) | (~stays & entering));
      previous = own, previous_places = places;
    }
    limit = distances[count - 1];
  });
  size_t size = count;
  while (size && !(distances[size - 1] < search.limit)) --size;
  return size;
}

template <class T>
size_t within(const TreeView<T>& tree, const Search<T>& search) {
  size_t size = 0;
  T limit = search.limit;
  visit(tree, search, limit, [&](uint32_t position, T) __attribute__((always_inline)) {
    search.found[size++] = position;
    if (size >= search.count) limit = 0;
  });
  return size < search.count ? size : search.count;
}

}  // namespace
}  // namespace opferry::kernels
