#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>

namespace repliq::detail {

template <class Signature>
class FunctionRef;

/// A parameter for a callable that outlives the call. Unlike std::function, it never allocates.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <std::invocable<Args...> Callable>
  FunctionRef(const Callable& callable)
      : callable_(std::addressof(callable)), invoke_([](const void* erased, Args... args) {
          return static_cast<Result>(
              (*static_cast<const Callable*>(erased))(std::forward<Args>(args)...));
        }) {}

  Result operator()(Args... args) const { return invoke_(callable_, std::forward<Args>(args)...); }

 private:
  const void* callable_;
  Result (*invoke_)(const void*, Args...);
};

}  // namespace repliq::detail
