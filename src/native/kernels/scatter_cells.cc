// The general scatter: one walk over the messages, updating the output in place.
#include "scatter.h"

namespace opferry::kernels {
namespace {

// Integers wrap around, as they do in NumPy and PyTorch; in signed arithmetic that is undefined.
template <class T>
auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) return std::make_unsigned_t<T>(value);
  else return value;
}

template <class T>
T mean_of(T sum, int64_t count) {
  if constexpr (std::is_integral_v<T>) return T(sum / count - (sum % count < 0));
  else return sum / T(count);
}

// Calls visit(cell, value, position) for the messages of some inner positions of one outer one.
// Takes copies, so that the compiler knows that no store changes them.
template <class T, class Visit>
void walk_slab(const ScatterLayout& layout, const Scatter<T> s, const Offsets origin,
               const Offsets* first, const Offsets* last, const Visit visit) {
  const Offsets step = layout.step;
  const size_t count = layout.message_count, nodes = layout.node_count, width = layout.width;
  const auto send = [&](size_t position, size_t row, const Offsets& at, size_t length) {
    const int64_t index = s.indices[at.index + position * step.index];
    const size_t cell = at.output + checked_index("indices", index, nodes) * step.output;
    const T* update = s.updates + at.update + row * step.update;
    if (s.weights) {
      const auto weight = wrapping(s.weights[at.weight + position * step.weight]);
      for (size_t k = 0; k < length; ++k) {
        visit(cell + k, T(wrapping(update[k]) * weight), position);
      }
    } else {
      for (size_t k = 0; k < length; ++k) visit(cell + k, update[k], position);
    }
  };
  const auto row_of = [&, rows = layout.row_count, rows_step = layout.rows_step](size_t position) {
    return s.rows ? checked_index("rows", s.rows[position * rows_step], rows) : position;
  };

  if (last - first == 1 && width == 1) {
    const Offsets at = origin + *first;
    for (size_t position = 0; position < count; ++position) send(position, row_of(position), at, 1);
    return;
  }
  for (size_t position = 0; position < count; ++position) {
    const size_t row = row_of(position);
    if (width == 1) {
      for (const Offsets* at = first; at != last; ++at) send(position, row, origin + *at, 1);
    } else {
      for (const Offsets* at = first; at != last; ++at) send(position, row, origin + *at, width);
    }
  }
}

// Different outer and inner positions never meet in a cell, so they can go to different threads.
template <class T, class Visit>
void walk(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s,
          const Visit& visit) {
  constexpr size_t kMinBand = 32;  // Elements: narrower bands would share cache lines.
  const size_t column_size = layout.message_count * layout.width, inner = layout.inner.size();
  const size_t band = std::min(inner, std::max(kMinBand / layout.width + 1, kGrain / column_size));
  const size_t bands = (inner + band - 1) / band;
  const size_t grain = kGrain / (band * column_size);
  machine.for_ranges(layout.outer.size() * bands, grain, [&](size_t first, size_t last) {
    for (size_t i = first; i < last; ++i) {
      const size_t begin = i % bands * band;
      const Offsets* at = layout.inner.data() + begin;
      walk_slab(layout, s, layout.outer[i / bands], at, at + std::min(band, inner - begin), visit);
    }
  });
}

}  // namespace

template <class T>
void scatter_cells(const Machine& machine, const ScatterLayout& layout, const Scatter<T>& s) {
  T* const out = s.output;
  const auto for_messages = [&](const auto& visit) { walk(machine, layout, s, visit); };
  const auto for_cells = [&](const auto& visit) {
    machine.for_ranges(s.data_size, kGrain, [&](size_t first, size_t last) {
      for (size_t cell = first; cell < last; ++cell) visit(cell);
    });
  };
  const auto add = [out](size_t cell, T value, size_t) {
    out[cell] = T(wrapping(out[cell]) + wrapping(value));
  };
  const auto keep_if = [&](auto stays) {
    for_messages([=](size_t cell, T value, size_t) {
      out[cell] = stays(out[cell], value) ? out[cell] : value;
    });
  };
  const auto replace_if = [&](auto wins) {
    for_messages([=, arg = s.arg](size_t cell, T value, size_t position) {
      const bool better = wins(value, out[cell]);
      out[cell] = better ? value : out[cell];
      arg[cell] = better ? int64_t(position) : arg[cell];
    });
    if (!s.start) return;
    for_cells([&](size_t cell) {
      if (s.arg[cell] == int64_t(layout.message_count)) out[cell] = s.data[cell];
    });
  };

  copy_data(machine, layout, s);
  if (s.start) for_messages([out, start = *s.start](size_t cell, T, size_t) { out[cell] = start; });
  switch (s.reduction) {
    case Reduction::kSum: return for_messages(add);
    case Reduction::kMax: return keep_if([](T kept, T v) { return (kept > v) | (kept != kept); });
    case Reduction::kMin: return keep_if([](T kept, T v) { return (kept < v) | (kept != kept); });
    case Reduction::kMaxAsOrt: return keep_if(std::greater<T>());
    case Reduction::kMinAsOrt: return keep_if(std::less<T>());
    case Reduction::kArgMax: return replace_if(std::greater<T>());
    case Reduction::kArgMin: return replace_if(std::less<T>());
    case Reduction::kMean: break;
  }
  std::vector<int64_t> counts(s.data_size);
  for_messages([add, count = counts.data()](size_t cell, T value, size_t position) {
    add(cell, value, position);
    ++count[cell];
  });
  for_cells([&](size_t cell) {
    if (counts[cell]) out[cell] = mean_of(out[cell], counts[cell] + !s.start);
  });
}

template void scatter_cells(const Machine&, const ScatterLayout&, const Scatter<float>&);
template void scatter_cells(const Machine&, const ScatterLayout&, const Scatter<double>&);
template void scatter_cells(const Machine&, const ScatterLayout&, const Scatter<int32_t>&);
template void scatter_cells(const Machine&, const ScatterLayout&, const Scatter<int64_t>&);

}  // namespace opferry::kernels
