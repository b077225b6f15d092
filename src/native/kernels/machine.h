// What a kernel may use to go fast. The caller lends the threads.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <type_traits>

#include "simd.h"

namespace opferry::kernels {

// The names of the SIMD paths that this processor runs, fastest first, separated by spaces.
const std::string& simd_names();

// The path of that name, or the fastest for an empty one.
const Simd& find_simd(const std::string& name);

// Kernels cut their work by its size alone, so no result depends on the number of threads.
struct Machine {
  using Task = std::function<void(size_t)>;

  const Simd& simd;
  std::function<void(size_t count, const Task&)> parallel_for;

  template <class T>
  const Loops<T>& loops() const {
    if constexpr (std::is_same_v<T, float>) return simd.float32;
    else return simd.float64;
  }

  template <class T>
  const PointLoops<T>& point_loops() const {
    if constexpr (std::is_same_v<T, float>) return simd.points.float32;
    else return simd.points.float64;
  }

  // Calls body(first, last) on ranges of `grain` items that together cover [0, count).
  template <class Body>
  void for_ranges(size_t count, size_t grain, const Body& body) const {
    grain = std::max<size_t>(grain, 1);
    parallel_for((count + grain - 1) / grain,
                 [&](size_t i) { body(i * grain, std::min(count, (i + 1) * grain)); });
  }

  // For work inside a task, since ORT's loops do not nest.
  Machine serial() const {
    return {simd, [](size_t count, const Task& task) {
              for (size_t i = 0; i < count; ++i) task(i);
            }};
  }
};

// Elements that are worth waking a thread for.
constexpr size_t kGrain = 1 << 15;

}  // namespace opferry::kernels
