// Farthest-point sampling and neighbour search, on several clouds at once.
#pragma once

#include <opferry/tensor.h>

#include <limits>

#include "kd_tree.h"
#include "machine.h"

namespace opferry::kernels {

// Points in rows. Cloud i has the rows from bounds[i] up to bounds[i + 1].
template <class T>
struct Clouds {
  const T* points;
  const int64_t* bounds;
  size_t count, width;

  Clouds(const char* name, const Tensor<T>& rows, const Tensor<int64_t>& pointers)
      : points(rows.data), bounds(pointers.data), count(pointers.size - 1) {
    const auto refuse = [&](const std::string& why) { throw std::invalid_argument(name + why); };
    if (rows.shape.size() != 2 || rows.shape[1] == 0) {
      refuse(" " + to_string(rows.shape) + " must have rank 2, and at least one coordinate");
    }
    if (rows.shape[0] > INT32_MAX) refuse(" has too many points");
    if (pointers.shape.size() != 1 || !pointers.size)
      refuse(" needs a vector of at least one pointer");
    if (bounds[0] < 0 || bounds[count] > rows.shape[0] ||
        !std::is_sorted(bounds, bounds + count + 1)) {
      refuse(" needs pointers that ascend, between 0 and " + std::to_string(rows.shape[0]));
    }
    width = rows.shape[1];
  }

  size_t size(size_t cloud) const { return bounds[cloud + 1] - bounds[cloud]; }
  const T* first(size_t cloud) const { return points + bounds[cloud] * width; }
};

// Writes counts[i] rows of cloud i, from starts[i] on, to allocate(their number).
template <class T, class Allocate>
void sample_farthest(const Machine& machine, const Clouds<T>& clouds, const int64_t* counts,
                     const int64_t* starts, const Allocate& allocate) {
  std::vector<size_t> before(clouds.count + 1);
  for (size_t i = 0; i < clouds.count; ++i) {
    if (counts[i] < 0 || counts[i] > INT32_MAX) {
      throw std::invalid_argument("counts holds " + std::to_string(counts[i]) +
                                  ", which is no number of points");
    }
    if (counts[i] && size_t(starts[i]) >= clouds.size(i)) {
      throw std::invalid_argument("starts holds " + std::to_string(starts[i]) +
                                  ", which is out of range for a cloud of " +
                                  std::to_string(clouds.size(i)) + " points");
    }
    before[i + 1] = before[i] + counts[i];
  }
  int64_t* const samples = allocate(before.back());
  machine.parallel_for(clouds.count, [&](size_t cloud) {
    if (!counts[cloud]) return;
    const size_t size = clouds.size(cloud), width = clouds.width;
    const size_t stride = (size + kSlack - 1) / kSlack * kSlack;
    // The padding repeats the first point, which then wins every tie with it.
    std::vector<T> columns(width * stride), reach(stride, std::numeric_limits<T>::infinity());
    for (size_t i = 0; i < stride; ++i) {
      const T* point = clouds.first(cloud) + (i < size ? i : 0) * width;
      for (size_t axis = 0; axis < width; ++axis) columns[axis * stride + i] = point[axis];
    }
    size_t chosen = starts[cloud];
    for (size_t i = before[cloud]; i < before[cloud + 1]; ++i) {
      samples[i] = clouds.bounds[cloud] + chosen;
      chosen =
          machine.point_loops<T>().farthest(columns.data(), width, stride, chosen, reach.data());
    }
  });
}

template <class T>
struct Neighbourhood {
  bool nearest;    // The nearest points in order, or else the first that the search meets.
  bool skip_same;  // Leave out the point that has the query's row number.
  size_t count;
  T limit;
};

// The neighbours of a run of queries in one cloud.
struct NeighbourRun {
  size_t cloud, first, last;
  std::vector<uint32_t> sizes, neighbours;
  size_t before = 0;

  template <class T>
  void search(const PointLoops<T>& loops, const KdTree<T>& tree, size_t offset, const T* queries,
              const Neighbourhood<T>& wanted) {
    const TreeView<T> view = tree.view();
    const size_t count = std::min(wanted.count + wanted.skip_same, tree.order.size());
    std::vector<T> query(view.box_width), distances(count + kSlack);
    std::vector<uint32_t> found(count + kSlack), stack(tree.depth + 1);
    const Search<T> one{query.data(),     count,       wanted.limit, found.data(),
                        distances.data(), stack.data()};
    sizes.resize(last - first);
    neighbours.reserve(sizes.size() * std::min<size_t>(count, 64));
    for (size_t row = first; row < last; ++row) {
      std::copy_n(queries + row * view.width, view.width, query.data());
      const size_t size = (wanted.nearest ? loops.nearest : loops.within)(view, one);
      size_t kept = 0;
      for (size_t i = 0; i < size; ++i) {
        const size_t point = offset + tree.order[found[i]];
        found[kept] = uint32_t(point);
        kept += !wanted.skip_same || point != row;
      }
      kept = sizes[row - first] = uint32_t(std::min(kept, wanted.count));
      neighbours.insert(neighbours.end(), found.data(), found.data() + kept);
    }
  }
};

// Writes the queries' rows and then their neighbours' rows to allocate(the number of pairs).
template <class T, class Allocate>
void find_neighbours(const Machine& machine, const Clouds<T>& x, const Clouds<T>& y,
                     const Neighbourhood<T>& wanted, const Allocate& allocate) {
  if (x.width != y.width)
    throw std::invalid_argument("x and y differ in their number of coordinates");
  constexpr size_t kRun = 256;
  std::vector<KdTree<T>> trees(wanted.count ? std::min(x.count, y.count) : 0);
  std::vector<NeighbourRun> runs;
  for (size_t cloud = 0; cloud < trees.size(); ++cloud) {
    const size_t end = y.bounds[cloud + 1];
    for (size_t first = y.bounds[cloud]; x.size(cloud) && first < end; first += kRun) {
      runs.push_back({cloud, first, std::min(first + kRun, end), {}, {}});
    }
  }
  machine.parallel_for(trees.size(), [&](size_t cloud) {
    if (x.size(cloud) && y.size(cloud)) trees[cloud] = {x.first(cloud), x.size(cloud), x.width};
  });
  machine.parallel_for(runs.size(), [&](size_t i) {
    const size_t cloud = runs[i].cloud;
    runs[i].search(machine.point_loops<T>(), trees[cloud], x.bounds[cloud], y.points, wanted);
  });

  size_t total = 0;
  for (NeighbourRun& run : runs) run.before = total, total += run.neighbours.size();
  int64_t* const pairs = allocate(total);
  machine.parallel_for(total ? runs.size() : 0, [&](size_t i) {
    const NeighbourRun& run = runs[i];
    int64_t* queries = pairs + run.before;
    std::copy(run.neighbours.begin(), run.neighbours.end(), queries + total);
    for (size_t row = run.first; row < run.last; ++row) {
      queries = std::fill_n(queries, run.sizes[row - run.first], int64_t(row));
    }
  });
}

}  // namespace opferry::kernels
