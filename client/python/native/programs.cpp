// Arrays come in through the buffer protocol, in the dtypes that the program declares, and go out as NumPy's.
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <nanobind/stl/tuple.h>
#include <algorithm>
#include <chrono>
#include <deque>

#include "client/program/fallbacks.h"
#include "client/program/parts.h"
#include "client/program/runner.h"
#include "client/python/native/bindings.h"

namespace sol::python {
namespace {

namespace nb = nanobind;
using program::Array;
using program::Program;
using program::Runner;

// Holds buffer-protocol views of some objects, which pins their memory. Its destructor needs the GIL.
class Loans {
 public:
  Loans() = default;
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  const Py_buffer& take(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &views_.emplace_back(), PyBUF_C_CONTIGUOUS) != 0) throw nb::python_error();
    return views_.back();
  }

  Array take(nb::handle object, DType dtype) {
    const Py_buffer& view = take(object);
    Array x = Array::borrowed(dtype, {view.shape, view.shape + view.ndim}, view.buf);
    if (x.bytes() != view.len) fail(SOL_INVALID, "an array of {} bytes is not {}", view.len, x.text());
    return x;
  }

 private:
  std::deque<Py_buffer> views_;
};

// A NumPy array of unsigned integers of the dtype's width, and the dtype's number.
nb::tuple exported(const Array& x) {
  const std::vector<size_t> shape(x.shape.begin(), x.shape.end());
  const nb::capsule owner(new std::shared_ptr(x.data),
                          [](void* held) noexcept { delete static_cast<std::shared_ptr<char>*>(held); });
  const nb::dlpack::dtype bits{static_cast<uint8_t>(nb::dlpack::dtype_code::UInt),
                               static_cast<uint8_t>(8 * bytesOf(x.dtype)), 1};
  return nb::make_tuple(nb::ndarray<nb::numpy>(x.data.get(), shape.size(), shape.data(), owner, nullptr, bits),
                        static_cast<int>(x.dtype));
}

// The program borrows Python's arrays. The binding keeps them alive for as long as the program.
std::shared_ptr<Program> parse(const std::string& framework, const std::string& json, const nb::list& arrays) {
  Loans loans;
  std::vector<std::shared_ptr<char>> memory;
  for (const nb::handle array : arrays)
    memory.emplace_back(std::shared_ptr<char>(), static_cast<char*>(loans.take(array).buf));
  return Program::parse(framework, json, memory);
}

// One call that has gradients.
struct Recording {
  explicit Recording(std::vector<bool> wanted) : tape(std::move(wanted)) {}

  nb::list backward(const nb::list& cotangents, bool stays, const std::vector<size_t>& stops) {
    Loans given;
    std::vector<std::optional<Array>> arrays(cotangents.size());
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (!cotangents[i].is_none()) arrays[i] = given.take(cotangents[i], dtypes.at(i));
    }
    {
      const nb::gil_scoped_release unlocked;
      arrays = tape.backward(std::move(arrays), stays, stops);
    }
    nb::list gradients;
    for (const std::optional<Array>& x : arrays) gradients.append(x ? nb::object(exported(*x)) : nb::none());
    return gradients;
  }

  Loans loans;
  program::Tape tape;
  std::vector<DType> dtypes;  // Of the outputs.
};

decltype(program::Planner::measured) receiverOf(const nb::object& measured) {
  if (measured.is_none()) return {};
  return [&measured](const std::vector<int>& stored, const std::vector<Array>& figures) {
    const nb::gil_scoped_acquire locked;
    nb::list arrays;
    for (const Array& x : figures) arrays.append(exported(x));
    measured(stored, arrays);
  };
}

DType dtypeFrom(const std::string& name) {
  const std::optional<DType> dtype = dtypeNamed(name);
  if (!dtype) fail(SOL_INVALID, "there is no dtype {}", name);
  return *dtype;
}

// `fallback` takes a node's number and its operands, and returns each result with the name of its dtype.
decltype(program::Planner::fallback) fallbackOf(const nb::object& fallback) {
  if (fallback.is_none()) return {};
  return [&fallback](const program::Node& node, const std::vector<Array>& operands) {
    const nb::gil_scoped_acquire locked;
    nb::list arrays;
    for (const Array& x : operands) arrays.append(exported(x));
    const nb::object made = fallback(node.number, arrays);
    Loans loans;
    std::vector<Array> results;
    for (const nb::handle result : made)
      results.push_back(loans.take(result[0], dtypeFrom(nb::cast<std::string>(result[1]))).copy());
    return results;
  };
}

// Without `plan`, the interpreter runs the segments. Any of the others may be None.
program::Planner plannerOf(const nb::callable& plan, uint64_t seed, const nb::object& measured, const nb::object& poll,
                           const nb::object& fallback) {
  using Clock = std::chrono::steady_clock;
  if (!plan.is_valid()) return {.fallback = fallbackOf(fallback)};
  return {[&plan](const program::PlanRequest& request) {
            const nb::gil_scoped_acquire locked;
            const nb::object made = plan(request.model, request.dimensions, request.parameterBytes, request.outputs,
                                         request.frozen, request.isTentative, request.nodes);
            return made.is_none() ? nullptr : nb::cast<std::shared_ptr<client::Executable>>(made);
          },
          [&poll, last = Clock::now()]() mutable {
            if (Clock::now() - last < std::chrono::milliseconds(100)) return;
            last = Clock::now();
            const nb::gil_scoped_acquire locked;
            if (PyErr_CheckSignals() != 0) throw nb::python_error();
            if (!poll.is_none()) poll();
          },
          seed, receiverOf(measured), fallbackOf(fallback)};
}

template <auto method>
auto callOn(const Runner& runner, const nb::list& inputs, const program::Planner& planner, Recording* recording) {
  Loans own;
  std::vector<Array> arrays;
  arrays.reserve(inputs.size());
  for (const nb::handle input : inputs)
    arrays.push_back((recording != nullptr ? recording->loans : own).take(input, runner.dtypeOf(arrays.size())));
  const nb::gil_scoped_release unlocked;
  return (runner.*method)(std::move(arrays), planner, recording != nullptr ? &recording->tape : nullptr);
}

bool compile(const Runner& runner, const nb::list& inputs, const nb::callable& plan, uint64_t seed,
             Recording* recording) {
  const nb::object none = nb::none();
  return callOn<&Runner::compile>(runner, inputs, plannerOf(plan, seed, none, none, none), recording);
}

nb::list run(const Runner& runner, const nb::list& inputs, const nb::callable& plan, uint64_t seed,
             Recording* recording, const nb::object& measured, const nb::object& poll, const nb::object& fallback) {
  nb::list outputs;
  for (const Array& x :
       callOn<&Runner::run>(runner, inputs, plannerOf(plan, seed, measured, poll, fallback), recording)) {
    outputs.append(exported(x));
    if (recording != nullptr) recording->dtypes.push_back(x.dtype);
  }
  return outputs;
}

nb::list interpret(const Runner& runner, const nb::list& inputs, const nb::object& fallback) {
  return run(runner, inputs, {}, 0, nullptr, nb::none(), nb::none(), fallback);
}

program::Lacking lackingFor(bool fallsBack) {
  return fallsBack ? program::Lacking::FallBack : program::Lacking::Refuse;
}

std::shared_ptr<Program> openFile(const std::string& framework, const std::filesystem::path& path, bool fallsBack) {
  return Program::open(framework, path, lackingFor(fallsBack));
}

// External data is looked for beside `path`.
std::shared_ptr<Program> readBytes(const std::string& framework, const nb::bytes& bytes,
                                   const std::optional<std::filesystem::path>& path, bool fallsBack) {
  return Program::read(framework, {bytes.c_str(), bytes.size()}, path ? path->c_str() : nullptr, lackingFor(fallsBack));
}

std::shared_ptr<Program> part(const Program& whole, size_t from, size_t to, const std::vector<std::string>& names) {
  std::vector<DType> dtypes(names.size());
  std::ranges::transform(names, dtypes.begin(), dtypeFrom);
  return program::partOf(whole, from, to, dtypes);
}

// Each entry has a stored tensor's position, its table of float32, and whether it keeps more bits.
std::shared_ptr<Program> calibrated(const Program& whole,
                                    const std::vector<std::tuple<size_t, nb::object, bool>>& entries) {
  Loans loans;
  Program::Calibration calibration;
  for (const auto& [position, table, keepsBits] : entries)
    calibration.emplace_back(position, loans.take(table, DType::F32).copy(), keepsBits);
  return whole.calibrated(calibration);
}

// Lets the inputs that are declared as scalars have any shape. It must be called before any runner is made.
void loosenScalars(Program& whole) {
  for (program::Port& port : whole.inputs) {
    if (port.shape && port.shape->empty()) port.shape.reset();
  }
}

// The operator and the name of each node of the main block.
std::vector<std::pair<std::string, std::string>> nodesOf(const Program& whole) {
  std::vector<std::pair<std::string, std::string>> nodes;
  nodes.reserve(whole.main.nodes.size());
  for (const program::Node& node : whole.main.nodes) nodes.emplace_back(node.op, node.name);
  return nodes;
}

}  // namespace

void bindPrograms(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<program::Stored>(module, "Stored")
      .def_ro("name", &program::Stored::name)
      .def_ro("trainable", &program::Stored::trainable)
      .def_ro("optional", &program::Stored::optional)
      .def_prop_ro("array", [](const program::Stored& self) { return exported(self.array); });
  nb::class_<program::Fallback>(module, "Fallback")
      .def_ro("number", &program::Fallback::number)
      .def_ro("op", &program::Fallback::op)
      .def_ro("name", &program::Fallback::name)
      .def_ro("source", &program::Fallback::source)
      .def_ro("stored", &program::Fallback::stored)
      .def_ro("used", &program::Fallback::used);
  nb::class_<Program>(module, "Program")
      .def_static("parse", parse, nb::keep_alive<0, 3>())
      .def_static("open", openFile, unlocked)
      .def_static("read", readBytes, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def_ro("has_codings", &Program::hasCodings)
      .def_prop_ro("fallbacks", program::fallbacksOf)
      .def("with_fallbacks", program::withFallbacks, nb::keep_alive<0, 1>())
      .def("nodes_like", program::nodesLike)
      .def("require_translatable", program::requireTranslatable, unlocked)
      .def("loosen_scalars", loosenScalars)
      .def_prop_ro("name", [](const Program& self) { return decoded(self.name); })
      .def_ro("framework", &Program::framework)
      .def_ro("ports", &Program::ports)
      .def_ro("draws", &Program::draws)
      .def_prop_ro("nodes", nodesOf)
      .def("names_across", program::namesAcross)
      .def("calibrated", calibrated, nb::keep_alive<0, 1>())
      .def("part", part, nb::keep_alive<0, 1>())
      .def_ro("stored", &Program::stored);
  nb::class_<Recording>(module, "Tape").def(nb::init<std::vector<bool>>()).def("backward", &Recording::backward);
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<std::shared_ptr<Program>, std::vector<size_t>, std::vector<bool>>())
      .def("run", run, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none())
      .def("compile", compile, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("interpret", interpret, nb::arg(), nb::arg("fallback") = nb::none())
      .def("profile", &Runner::profile, unlocked);
}

}  // namespace sol::python
