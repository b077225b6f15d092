// The scatter of whole rows. Messages are first sorted by node, which costs 8 bytes each and turns
// random writes into reads that can be prefetched. Threads then share out the nodes.
#include <memory>
#include <numeric>

#include "scatter.h"

namespace opferry::kernels {
namespace {

// The messages, cut into runs that are each sorted by node. Threads that sorted into one array
// would fight over its cache lines.
struct SortedMessages {
  size_t nodes, runs, bounds_stride;
  std::vector<uint32_t> bounds;
  std::unique_ptr<Message[]> messages;

  SortedMessages(const Machine& machine, const ScatterLayout& layout, const int64_t* indices,
                 const int64_t* rows)
      : nodes(layout.node_count),
        // A run should bring each node several messages, to pay for its own loop.
        runs(std::clamp<size_t>(layout.message_count / std::max(8 * nodes, kGrain), 1, 4)),
        bounds_stride(nodes + 2),
        bounds(runs * bounds_stride),
        messages(new Message[layout.message_count + kLookAhead]) {
    const size_t count = layout.message_count;
    machine.parallel_for(runs, [&](size_t run) {
      sort(layout, indices, rows, count * run / runs, count * (run + 1) / runs,
           &bounds[run * bounds_stride + 1]);
    });
    std::fill_n(&messages[count], kLookAhead, Message{0, 0});
  }

  // A counting sort, which keeps the order of each node's messages. The running sum leaves the
  // start of node n in next[n], and placing its messages moves that on to the start of node n + 1.
  void sort(const ScatterLayout& layout, const int64_t* indices, const int64_t* rows, size_t first,
            size_t last, uint32_t* next) {
    const size_t row_count = layout.row_count, rows_step = layout.rows_step;
    const auto node_of = [indices, step = layout.step.index, length = nodes](size_t i) {
      return checked_index("indices", indices[i * step], length);
    };
    for (size_t i = first; i < last; ++i) ++next[node_of(i) + 1];
    next[-1] = next[0] = uint32_t(first);
    std::partial_sum(next, next + nodes, next);
    Message* const sorted = messages.get();
    constexpr size_t kAhead = 24;
    const bool fetch = (last - first) * sizeof(Message) > (1 << 19);
    for (size_t i = first; i < last; ++i) {
      // Once the messages outgrow the cache, every store would wait for its line.
      if (fetch && i + kAhead < last) __builtin_prefetch(sorted + next[node_of(i + kAhead)], 1);
      const size_t row = rows ? checked_index("rows", rows[i * rows_step], row_count) : i;
      sorted[next[node_of(i)]++] = {uint32_t(i), uint32_t(row)};
    }
  }

  // The first node at which this much work is done, counting one for a node and for a message.
  size_t node_after(size_t work) const {
    const auto is_before = [&](const uint32_t& bound) {
      const size_t node = &bound - bounds.data();
      size_t done = node;
      for (size_t i = 0; i < bounds.size(); i += bounds_stride) {
        done += bounds[i + node] - bounds[i];
      }
      return done < work;
    };
    return std::partition_point(bounds.begin(), bounds.begin() + nodes, is_before) - bounds.begin();
  }
};

template <class T>
void reduce_slab(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s,
                 const SortedMessages& sorted, const Offsets& origin) {
  const size_t work = layout.node_count + layout.message_count;
  const size_t grain = 4 * kGrain / (layout.inner.size() * layout.width);
  machine.for_ranges(work, grain, [&](size_t from, size_t to) {
    const size_t first = sorted.node_after(from), last = sorted.node_after(to);
    for (const Offsets& inner : layout.inner) {
      const Offsets at = origin + inner;
      const Groups<T> groups{s.reduction,
                             sorted.bounds.data(), sorted.runs, sorted.bounds_stride,
                             sorted.messages.get(),
                             uint32_t(layout.message_count),
                             layout.width,
                             s.updates + at.update,
                             layout.step.update,
                             s.weights ? s.weights + at.weight : nullptr,
                             layout.step.weight,
                             s.start,
                             s.data + at.output,
                             s.output + at.output,
                             s.arg ? s.arg + at.output : nullptr,
                             layout.step.output};
      machine.loops<T>().reduce_groups(groups, first, last);
    }
  });
}

}  // namespace

template <class T>
void scatter_rows(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s) {
  if (!layout.covers_data) copy_data(machine, layout, s);
  const auto reduce_slabs = [&](const Machine& within, size_t first, size_t last) {
    std::optional<SortedMessages> sorted;
    for (size_t i = first; i < last; ++i) {
      const Offsets& origin = layout.outer[i];
      if (!sorted || origin.index != layout.outer[i - 1].index) {
        sorted.emplace(within, layout, s.indices + origin.index, s.rows);
      }
      reduce_slab(within, layout, s, *sorted, origin);
    }
  };
  // Threads share a large slab, and take small ones whole.
  const size_t slabs = layout.outer.size(), slab_size = layout.size / slabs;
  if (slabs == 1 || slab_size > 16 * kGrain) return reduce_slabs(machine, 0, slabs);
  machine.for_ranges(slabs, 16 * kGrain / slab_size, [&](size_t first, size_t last) {
    reduce_slabs(machine.serial(), first, last);
  });
}

template void scatter_rows(const Machine&, const ScatterLayout&, const Scatter<float>&);
template void scatter_rows(const Machine&, const ScatterLayout&, const Scatter<double>&);

}  // namespace opferry::kernels
