// Measures Log's error on every float32, against the C library's double-precision log.
// Its argument is the step between bit patterns: 1, for all of them, by default.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <vector>

#include "machine.h"

using namespace opferry::kernels;

int main(int count, char** arguments) {
  const uint64_t step = count > 1 ? std::stoull(arguments[1]) : 1;
  std::vector<const Simd*> paths;
  std::istringstream names(simd_names());
  for (std::string name; names >> name;) paths.push_back(&find_simd(name));

  constexpr size_t kBatch = 4096;
  std::vector<float> x(kBatch), y(kBatch);
  std::vector<double> exact(kBatch), per_ulp(kBatch), worst(paths.size());
  for (uint64_t next = 0; next < uint64_t(1) << 32;) {
    for (size_t i = 0; i < kBatch; ++i, next += step) {
      const auto bits = uint32_t(next);
      std::memcpy(&x[i], &bits, sizeof bits);
      exact[i] = x[i] < 0 ? NAN : std::log(double(x[i]));
      per_ulp[i] = std::isnormal(exact[i]) ? std::ldexp(1.0, 23 - std::ilogb(exact[i])) : 0;
    }
    for (size_t p = 0; p < paths.size(); ++p) {
      paths[p]->log(x.data(), y.data(), kBatch);
      for (size_t i = 0; i < kBatch; ++i) {
        const bool same = y[i] == exact[i] || (std::isnan(y[i]) && std::isnan(exact[i]));
        const bool comparable = per_ulp[i] != 0 && std::isfinite(y[i]);
        const double error = same ? 0 : comparable ? std::abs(y[i] - exact[i]) * per_ulp[i] : INFINITY;
        worst[p] = std::max(worst[p], error);
      }
    }
  }

  bool passed = true;
  for (size_t p = 0; p < paths.size(); ++p) {
    std::printf("%-8s at most %.3f ULP\n", paths[p]->name, worst[p]);
    passed &= worst[p] < 1;
  }
  return !passed;
}
