// Reduces the rows that each node receives. A node's result stays in registers until it is
// complete, and its messages come in their original order, so the result is that of a plain loop,
// bit for bit.
#pragma once

#include "../simd.h"
#include "vector.h"

namespace opferry::kernels {
namespace {

template <Reduction R, class V>
OPFERRY_INLINE V combine(V kept, V value) {
  if constexpr (R == Reduction::kMaxAsOrt) return kept > value ? kept : value;
  else if constexpr (R == Reduction::kMinAsOrt) return kept < value ? kept : value;
  else if constexpr (R == Reduction::kMax) return kept != kept ? kept : kept > value ? kept : value;
  else if constexpr (R == Reduction::kMin) return kept != kept ? kept : kept < value ? kept : value;
  else return kept + value;
}

template <Reduction R>
constexpr bool kHasArg = R == Reduction::kArgMax || R == Reduction::kArgMin;

// Columns from `column`, `Count` vectors of `Bytes` wide, of one node.
template <class T, Reduction R, size_t Bytes, size_t Count>
OPFERRY_INLINE void reduce_block(const Groups<T>& g, size_t node, size_t column) {
  using V = Vector<T, Bytes>;
  using Positions = decltype(V{} < V{});
  constexpr size_t kStep = Bytes / sizeof(T);
  const size_t cell = node * g.node_stride + column;
  const uint32_t* const bounds = g.bounds + node;
  const size_t bounds_end = g.runs * g.bounds_stride;
  uint32_t received = 0;
  for (size_t i = 0; i < bounds_end; i += g.bounds_stride) received += bounds[i + 1] - bounds[i];
  const bool restart = g.start && received;
  const Positions none = Positions{} + int32_t(g.message_count);

  V kept[Count];
  [[maybe_unused]] Positions winner[Count];
  OPFERRY_UNROLL
  for (size_t k = 0; k < Count; ++k) {
    kept[k] = restart ? splat<V>(*g.start) : load<V>(g.data + cell + k * kStep);
    winner[k] = none;
  }

  const T* updates = g.updates + column;
  const auto accumulate = [&](size_t run, auto weigher) __attribute__((always_inline)) {
    const Message* const last = g.messages + bounds[run + 1];
    for (const Message* message = g.messages + bounds[run]; message != last; ++message) {
      const T* ahead = updates + message[kLookAhead].row * g.update_stride;
      OPFERRY_UNROLL
      for (size_t byte = 0; byte < Count * Bytes; byte += 64) {
        __builtin_prefetch(ahead + byte / sizeof(T));
      }
      __builtin_prefetch(ahead + Count * kStep - 1);  // Rows are seldom aligned to cache lines.

      const auto weigh = weigher(message);
      const T* row = updates + message->row * g.update_stride;
      OPFERRY_UNROLL
      for (size_t k = 0; k < Count; ++k) {
        const V value = weigh(load<V>(row + k * kStep));
        if constexpr (kHasArg<R>) {
          const Positions wins = R == Reduction::kArgMax ? value > kept[k] : value < kept[k];
          kept[k] = wins ? value : kept[k];
          winner[k] = wins ? Positions{} + int32_t(message->position) : winner[k];
        } else {
          kept[k] = combine<R>(kept[k], value);
        }
      }
    }
  };
  for (size_t run = 0; run < bounds_end; run += g.bounds_stride) {
    if (g.weights) {
      accumulate(run, [&](const Message* message) {
        __builtin_prefetch(g.weights + message[kLookAhead].position * g.weight_stride);
        const T weight = g.weights[message->position * g.weight_stride];
        return [weight](V value) { return value * weight; };
      });
    } else {
      accumulate(run, [](const Message*) { return [](V value) { return value; }; });
    }
  }

  OPFERRY_UNROLL
  for (size_t k = 0; k < Count; ++k) {
    if constexpr (kHasArg<R>) {
      kept[k] = winner[k] == none ? load<V>(g.data + cell + k * kStep) : kept[k];
      const auto wide = __builtin_convertvector(winner[k], Vector<int64_t, kStep * 8>);
      std::memcpy(g.arg + cell + k * kStep, &wide, sizeof wide);
    } else if constexpr (R == Reduction::kSum) {
      if (g.reduction == Reduction::kMean && received) kept[k] /= T(received + !g.start);
    }
    store(g.output + cell + k * kStep, kept[k]);
  }
}

// Covers a row with the widest blocks that fit. The last block overlaps the one before it, which is
// harmless because a block reads nothing that another writes.
template <class T, Reduction R, size_t Bytes, size_t Count>
void reduce_nodes(const Groups<T>& shared, size_t first, size_t last) {
  constexpr size_t kBlock = Count * Bytes / sizeof(T);
  if (shared.width < kBlock) {
    if constexpr (Count > 1) {
      reduce_nodes<T, R, Bytes, Count / 2>(shared, first, last);
    } else if constexpr (Bytes > kMinRowBytes) {
      reduce_nodes<T, R, Bytes / 2, 1>(shared, first, last);
    }
    return;
  }
  const Groups<T> g = shared;  // A copy that no store can alias.
  for (size_t node = first; node < last; ++node) {
    for (size_t column = 0; column < g.width; column += kBlock) {
      reduce_block<T, R, Bytes, Count>(g, node,
                                       column + kBlock <= g.width ? column : g.width - kBlock);
    }
  }
}

template <class T, Reduction R>
void reduce_as(const Groups<T>& g, size_t first, size_t last) {
  // As many accumulators as leave room in the registers.
  reduce_nodes<T, R, kBytes, kHasArg<R> || kBytes == 64 ? 4 : 8>(g, first, last);
}

template <class T>
void reduce_groups(const Groups<T>& g, size_t first, size_t last) {
  switch (g.reduction) {
    case Reduction::kSum:
    case Reduction::kMean: return reduce_as<T, Reduction::kSum>(g, first, last);
    case Reduction::kMax: return reduce_as<T, Reduction::kMax>(g, first, last);
    case Reduction::kMin: return reduce_as<T, Reduction::kMin>(g, first, last);
    case Reduction::kMaxAsOrt: return reduce_as<T, Reduction::kMaxAsOrt>(g, first, last);
    case Reduction::kMinAsOrt: return reduce_as<T, Reduction::kMinAsOrt>(g, first, last);
    case Reduction::kArgMax: return reduce_as<T, Reduction::kArgMax>(g, first, last);
    case Reduction::kArgMin: return reduce_as<T, Reduction::kArgMin>(g, first, last);
  }
}

}  // namespace
}  // namespace opferry::kernels
