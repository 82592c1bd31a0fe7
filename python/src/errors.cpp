#include <exception>
#include <utility>

#include "module.hpp"

namespace repliq::python {
namespace {

unsigned long main_thread = 0;
/// What a signal handler raised, on its way out of the call that it ran in.
thread_local std::exception_ptr pending_interrupt;

void set_error(const char* kind, ErrorCode code, std::string_view message,
               const std::vector<int>& ranks = {}) {
  raise_pending_interrupt();
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"));
  const nb::tuple arguments = nb::make_tuple(kind, code, text, ranks);
  PyObject* made = nullptr;
  enter_python([&] {
    PyObject* module = PyImport_ImportModule("repliq._errors");
    if (module != nullptr) made = PyObject_CallMethod(module, "make_error", "O", arguments.ptr());
    Py_XDECREF(module);
  });
  const nb::object error = nb::steal(made);
  if (error) PyErr_SetObject(error.type().ptr(), error.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) try {
  try {
    std::rethrow_exception(thrown);
  } catch (const AgreedError& error) {
    set_error("agreed", error.code(), error.what(), error.ranks());
  } catch (const FatalError& error) {
    set_error("fatal", error.code(), error.what(), error.ranks());
  } catch (const Error& error) {
    set_error("local", error.code(), error.what());
  } catch (const std::bad_alloc& error) {
    set_error("local", ErrorCode::out_of_memory, error.what());
  }
} catch (nb::python_error& error) {
  error.restore();
}

}  // namespace

bool python_was_interrupted() {
  // No other thread runs handlers, so no other need queue for the GIL.
  if (PyThread_get_thread_ident() != main_thread || !nb::is_alive()) return false;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return false;
  pending_interrupt = std::make_exception_ptr(nb::python_error());
  return true;
}

void raise_pending_interrupt() {
  if (pending_interrupt) std::rethrow_exception(std::exchange(pending_interrupt, nullptr));
}

void bind_errors(nb::module_& module) {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  nb::enum_<ErrorCode>(module, "ErrorCode")
      .value("invalid_argument", ErrorCode::invalid_argument)
      .value("not_found", ErrorCode::not_found)
      .value("not_writer", ErrorCode::not_writer)
      .value("expired", ErrorCode::expired)
      .value("pin_limit", ErrorCode::pin_limit)
      .value("file", ErrorCode::file)
      .value("out_of_memory", ErrorCode::out_of_memory)
      .value("device", ErrorCode::device)
      .value("mismatch", ErrorCode::mismatch)
      .value("timeout", ErrorCode::timeout)
      .value("transport", ErrorCode::transport)
      .value("interrupted", ErrorCode::interrupted)
      .value("other", ErrorCode::other)
      .value("evicted", ErrorCode::evicted)
      .value("rank_lost", ErrorCode::rank_lost);
  nb::register_exception_translator(translate);
}

}  // namespace repliq::python
