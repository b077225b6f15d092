#include "machine.h"

#include <stdexcept>
#include <vector>

namespace opferry::kernels {
namespace {

std::vector<const Simd*> supported() {
  std::vector<const Simd*> paths;
#ifdef OPFERRY_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      paths.push_back(&avx512);
    }
    paths.push_back(&avx2);
  }
#endif
  paths.push_back(&portable);
  return paths;
}

}  // namespace

const std::string& simd_names() {
  static const std::string names = [] {
    std::string text;
    for (const Simd* path : supported()) text.append(text.empty() ? "" : " ").append(path->name);
    return text;
  }();
  return names;
}

const Simd& find_simd(const std::string& name) {
  for (const Simd* path : supported()) {
    if (name.empty() || name == path->name) return *path;
  }
  throw std::invalid_argument("this processor has no SIMD path '" + name +
                              "'; OPFERRY_SIMD may be one of: " + simd_names());
}

}  // namespace opferry::kernels
