#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace opferry::kernels {

[[noreturn]] __attribute__((noinline, cold)) inline void refuse_index(const char* input,
                                                                      int64_t index,
                                                                      size_t length) {
  throw std::invalid_argument(std::string(input) + " holds " + std::to_string(index) +
                              ", which is out of range for an axis of length " +
                              std::to_string(length));
}

// An index from 0, given one that may count from the end.
inline size_t checked_index(const char* input, int64_t index, size_t length) {
  if (__builtin_expect(size_t(index) < length, 1)) return size_t(index);
  if (index >= 0 || size_t(index) + length >= length) refuse_index(input, index, length);
  return size_t(index) + length;
}

}  // namespace opferry::kernels
