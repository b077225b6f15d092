// What the operators of domain "opferry", version 1, share. docs/format.rst specifies them.
#pragma once

#include <opferry/kernel.h>

#include <cstdlib>

#include "machine.h"

namespace opferry {

// Chooses the SIMD path when a session is created.
class Operator {
 protected:
  kernels::Machine machine(const Context& context) const {
    return {simd_, [&context](size_t count, const kernels::Machine::Task& task) {
              context.parallel_for(count, task);
            }};
  }

 private:
  static const char* requested_path() {
    const char* name = std::getenv("OPFERRY_SIMD");
    return name ? name : "";
  }

  const kernels::Simd& simd_ = kernels::find_simd(requested_path());
};

template <class T>
T single_value(const Context& context, size_t index, const char* name) {
  const auto tensor = context.input<T>(index);
  if (tensor.size != 1) throw std::invalid_argument(std::string(name) + " must hold one value");
  return *tensor.data;
}

// ORT does not check that a node names the outputs that its operator requires.
template <class T>
T* required_output(const Context& context, size_t index, const Shape& shape) {
  T* data = context.output<T>(index, shape);
  if (data || !element_count(shape)) return data;
  throw std::invalid_argument("output " + std::to_string(index) + " is missing");
}

void add_elementwise(Domain& domain);
void add_scatter(Domain& domain);
void add_linalg(Domain& domain);
void add_order(Domain& domain);
void add_points(Domain& domain);

}  // namespace opferry
