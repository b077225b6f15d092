// Write an ONNX Runtime kernel as a small class. Header only; C++17; links against nothing.
//
//   struct Scale {
//     float factor;
//     explicit Scale(const opferry::Attributes& attributes)  // Optional.
//         : factor(attributes.number("factor", 1)) {}
//     void operator()(const opferry::Context& context) const {
//       auto x = context.input<float>(0);
//       float* y = context.output<float>(0, x.shape);
//       for (size_t i = 0; i < x.size; ++i) y[i] = factor * x.data[i];
//     }
//   };
//
//   OPFERRY_OPERATORS("my.domain", domain) {
//     domain.add<Scale>("Scale", {opferry::tensor<float>}, {opferry::tensor<float>});
//   }
//
// ORT builds one object for each node, and may call it from several threads at once.
// An exception becomes an ORT error.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "context.h"

namespace opferry {

// An input or an output in an operator's signature.
struct Parameter {
  ort::ElementType type;
  ort::Arity arity;
};

template <class T>
inline constexpr Parameter tensor{element_type<T>(), ort::Arity::kRequired};
template <class T>
inline constexpr Parameter optional_tensor{element_type<T>(), ort::Arity::kOptional};

// No exception may cross into ORT, which could be built by another compiler.
template <class Function>
OrtStatus* as_status(const OrtApi* api, Function&& function) noexcept {
  try {
    function();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return ort::CreateStatus(api, ort::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return ort::CreateStatus(api, ort::ErrorCode::kRuntimeException, error.what());
  } catch (...) {
    return ort::CreateStatus(api, ort::ErrorCode::kFail, "the kernel threw an unknown exception");
  }
}

// The operators of one ONNX domain. It must outlive every session that uses it.
class Domain {
 public:
  Domain(const OrtApi* api, const char* name) : api_(api), handle_(nullptr, Release{api}) {
    OrtCustomOpDomain* handle = nullptr;
    check(api, ort::CreateCustomOpDomain(api, name, &handle));
    handle_.reset(handle);
  }

  // Add a name again with other types to overload it.
  template <class Kernel>
  void add(std::string name, std::vector<Parameter> inputs, std::vector<Parameter> outputs) {
    Operator& op = operators_.emplace_back(std::move(name), std::move(inputs), std::move(outputs));
    op.CreateKernelV2 = [](const ort::CustomOp*, const OrtApi* api, const OrtKernelInfo* info,
                           void** node) {
      return as_status(api, [&] {
        if constexpr (std::is_constructible_v<Kernel, Attributes>) {
          *node = new Node<Kernel>{api, Kernel(Attributes(api, info))};
        } else {
          *node = new Node<Kernel>{api, Kernel()};
        }
      });
    };
    op.KernelComputeV2 = [](void* pointer, OrtKernelContext* context) {
      const auto& node = *static_cast<const Node<Kernel>*>(pointer);
      return as_status(node.api, [&] { node.kernel(Context(node.api, context)); });
    };
    op.KernelDestroy = [](void* node) { delete static_cast<Node<Kernel>*>(node); };
    check(api_, ort::CustomOpDomain_Add(api_, handle_.get(), &op));
  }

  OrtCustomOpDomain* handle() const { return handle_.get(); }

 private:
  template <class Kernel>
  struct Node {
    const OrtApi* api;
    Kernel kernel;
  };

  struct Operator : ort::CustomOp {
    std::string name;
    std::vector<Parameter> inputs, outputs;

    static const Operator& of(const CustomOp* op) { return *static_cast<const Operator*>(op); }

    Operator(std::string op_type, std::vector<Parameter> in, std::vector<Parameter> out)
        : CustomOp{}, name(std::move(op_type)), inputs(std::move(in)), outputs(std::move(out)) {
      using Op = const CustomOp*;
      version = ort::kApiVersion;
      GetName = [](Op op) { return of(op).name.c_str(); };
      GetExecutionProviderType = [](Op) -> const char* { return nullptr; };  // The CPU.
      GetInputTypeCount = [](Op op) { return of(op).inputs.size(); };
      GetInputType = [](Op op, size_t i) { return of(op).inputs[i].type; };
      GetInputCharacteristic = [](Op op, size_t i) { return of(op).inputs[i].arity; };
      GetInputMemoryType = [](Op, size_t) { return ort::MemoryType::kDefault; };
      GetOutputTypeCount = [](Op op) { return of(op).outputs.size(); };
      GetOutputType = [](Op op, size_t i) { return of(op).outputs[i].type; };
      GetOutputCharacteristic = [](Op op, size_t i) { return of(op).outputs[i].arity; };
      GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Op) { return 1; };
      GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Op) { return 1; };
      GetStartVersion = [](Op) { return 1; };
      GetEndVersion = [](Op) { return int{INT32_MAX}; };
    }
  };

  struct Release {
    const OrtApi* api;
    void operator()(OrtCustomOpDomain* handle) const { ort::ReleaseCustomOpDomain(api, handle); }
  };

  const OrtApi* api_;
  std::deque<Operator> operators_;  // ORT keeps their addresses, and a deque never moves them.
  std::unique_ptr<OrtCustomOpDomain, Release> handle_;
};

// The state behind OPFERRY_OPERATORS: one domain, built on first use and shared by all sessions.
// It is never destroyed. When the process exits, ONNX Runtime may have been unloaded already, or a
// session in a static variable may still be using the operators.
class Library {
 public:
  OrtStatus* add_to(OrtSessionOptions* options, const ort::ApiBase* base, const char* name,
                    void (*define)(Domain&)) noexcept {
    const OrtApi* api = base->GetApi(ort::kApiVersion);
    if (!api) {
      return ort::CreateStatus(base->GetApi(1), ort::ErrorCode::kFail,
                               "this operator library needs ONNX Runtime 1.17 or later");
    }
    return as_status(api, [&] {
      std::lock_guard<std::mutex> lock(mutex_);
      if (!domain_) {
        auto domain = std::make_unique<Domain>(api, name);
        define(*domain);
        domain_ = std::move(domain);
      }
      check(api, ort::AddCustomOpDomain(api, options, domain_->handle()));
    });
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<Domain> domain_;
};

}  // namespace opferry

// Defines the entry point that ORT looks for. Use it once in a library, followed by a body.
#define OPFERRY_OPERATORS(domain_name, domain)                                      \
  static void opferry_define_operators(::opferry::Domain&);                         \
  OPFERRY_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,           \
                                              const ::opferry::ort::ApiBase* base) { \
    static auto* const library = new ::opferry::Library;                            \
    return library->add_to(options, base, domain_name, opferry_define_operators);   \
  }                                                                                 \
  static void opferry_define_operators(::opferry::Domain& domain)
