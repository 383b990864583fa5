// The parts of the Python module that have files of their own. native.pyi declares them.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace npu {

// A number or a string. Anything else is None.
inline py::object constant_to_python(const c10::IValue& value) {
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (!value.isComplexDouble()) return py::none();
  auto number = value.toComplexDouble();
  return py::reinterpret_steal<py::object>(PyComplex_FromDoubles(number.real(), number.imag()));
}

void bind_allocation(py::module_& m);
void bind_watch(py::module_& m);
void bind_alerts(py::module_& m);
void bind_dry_run(py::module_& m);
void bind_graphs(py::module_& m);
void bind_observer(py::module_& m);
void bind_memory(pybind11::module_& m);
void bind_waiting(pybind11::module_& m);
void bind_process_group(py::module_& m);
void bind_programs(py::module_& m);
void bind_statistics(py::module_& m);

}  // namespace npu
