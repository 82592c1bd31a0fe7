#pragma once

#include <functional>
#include <memory>

#include <nanobind/nanobind.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <repliq/repliq.hpp>

// repliq._core: the C++ API as it is. The Python modules beside it give it Python's habits.
namespace repliq::python {

namespace nb = nanobind;

/// Makes a call of Python's C interface that may wait for the GIL. An exiting interpreter ends its
/// daemon threads there, and to unwind one through C++ would abort, so it sleeps instead.
/// Not inlined, as a noexcept caller would let the compiler drop the guard.
[[gnu::noinline]] inline void enter_python(const std::function<void()>& call) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      while (!returned) pause();
    }
  } guard;
  call();
  guard.returned = true;
}

[[noreturn]] inline void reject(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

/// Releases the GIL for its scope.
class WithoutGil {
 public:
  WithoutGil() = default;
  ~WithoutGil() {
    enter_python([&] { PyEval_RestoreThread(state_); });
    release_adopted();
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

struct ReleaseImports {
  ReleaseImports() noexcept { release_adopted(); }
};

/// For calls that may wait, and for those that do not. Both release finished imports.
using Blocking = nb::call_guard<WithoutGil>;
using Brief = nb::call_guard<ReleaseImports>;

/// A context that closes when it is told to, as a collective call cannot be left to the collector.
class ContextHandle {
 public:
  ContextHandle(Options options, std::optional<MPI_Fint> communicator);
  /// A follower's has no collective call to make, and so does close with its handle.
  explicit ContextHandle(const Follower& follower);
  ~ContextHandle();
  ContextHandle(const ContextHandle&) = delete;
  ContextHandle& operator=(const ContextHandle&) = delete;

  /// Throws once it is closed. The result keeps it from closing under another thread's call.
  std::shared_ptr<Context> open() const;
  /// This outlives the close, as replicas do.
  Context& context() const noexcept { return *context_; }
  bool closed() const noexcept { return !open_; }
  void close(bool in_haste);

 private:
  void keep_open();

  bool follows_ = false;
  std::shared_ptr<Context> context_;
  /// The same, and its last copy closes it.
  std::shared_ptr<Context> open_;
  std::shared_ptr<bool> in_haste_ = std::make_shared<bool>(false);
};

/// What every context has in Python.
Options with_python_habits(Options options);
/// For Options::interrupt: runs Python's signal handlers, and says whether one raised.
bool python_was_interrupted();
/// Throws what that handler raised, unless a call has done so.
void raise_pending_interrupt();

void bind_errors(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_context(nb::module_& module);
void bind_dlpack_import(nb::module_& module);
void bind_dlpack_export(nb::module_& module);
void bind_following(nb::module_& module);
void bind_store(nb::module_& module);
void bind_working_copy(nb::module_& module);
void bind_workspaces(nb::module_& module);

}  // namespace repliq::python
