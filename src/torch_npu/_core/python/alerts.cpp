#include "bridge/alerts.h"

#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "runtime/chip.h"

namespace npu {
namespace {

// Tensors are shallow copies, so that the program's own get no Python object.
py::object plain_value(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const auto& tensor = value.toTensor();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return plain_value(tensor.item());
    return py::cast(at::Tensor(tensor.variable_data()));
  }
  if (!value.isList()) return constant_to_python(value);
  py::list items;
  for (const auto& item : value.toListRef()) items.append(plain_value(item));
  return items;
}

}  // namespace

void bind_alerts(py::module_& m) {
  m.def("set_inspector", [](py::function function) {
    set_inspector([inspect = function.release()](const auto& op, auto arguments) {
      py::gil_scoped_acquire gil;
      py::dict named;
      for (size_t i = 0; i < arguments.size(); ++i) {
        const auto& argument = op.schema().arguments()[i];
        bool is_dtype = arguments[i].isInt() && names_dtype(argument);
        named[argument.name().c_str()] =
            is_dtype ? py::cast(arguments[i].toScalarType()) : plain_value(arguments[i]);
      }
      inspect(c10::toString(op.operator_name()), named);
    });
  });
  m.def("clear_alerts", &clear_alerts);
  m.def("set_alert", [](const std::string& overload, int triggers, const std::vector<at::ScalarType>& dtypes,
                        int64_t elements, bool contiguous_results) {
    Alert alert{.triggers = triggers, .elements = elements, .contiguous_results = contiguous_results};
    for (auto dtype : dtypes) alert.dtypes.set(size_t(dtype));
    alert_for(overload) = alert;
  });
  m.def("keep_strides", [](bool keeps) { return std::exchange(keeps_strides, keeps); });
  m.def("stand_in_for_kernel", [](bool inside) { return std::exchange(in_reused_kernel, inside); });
}

}  // namespace npu
