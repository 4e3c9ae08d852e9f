#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/python/native/bindings.h"

namespace sol::python {

namespace nb = nanobind;

nb::object decoded(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

client::Observer observerOf(const nb::object& listener) {
  // A listener need not have these.
  const auto optional = [&](const char* method) {
    return [&listener, method](const auto&... arguments) {
      const nb::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      const nb::object call = nb::getattr(listener, method, nb::none());
      if (!call.is_none()) call(decoded(arguments)...);
    };
  };
  return {.compiling =
              [&](const auto& hash, const auto& inputs, const auto& outputs) {
                const nb::gil_scoped_acquire locked;
                listener.attr("compiling")(hash, inputs, outputs);
              },
          .progress =
              [&](const auto& stage, unsigned done, unsigned total) {
                const nb::gil_scoped_acquire locked;
                listener.attr("progress")(stage, done, total);
              },
          .waiting = optional("waiting"),
          .missed = optional("missed"),
          .notice = optional("notice")};
}

}  // namespace sol::python
