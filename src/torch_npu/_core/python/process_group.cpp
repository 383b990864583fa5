// Python cannot subclass c10d's Backend, nor all of its Work. These two hand every decision to
// torch_npu.distributed.
#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "python/bindings.h"
#include "python/waiting.h"
#include "runtime/versions.h"

namespace npu {
namespace {

// The handle of a collective. Its future orders the waiter's stream after the finisher's.
class Completion final : public versions::Work {
 public:
  Completion(std::string name, std::vector<at::Tensor> results, std::vector<c10::Device> devices)
      : name_(std::move(name)), results_(std::move(results)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices)) {}

  // The future's callbacks run here, after `wait` has been released.
  void complete(const std::optional<py::object>& failure) {
    std::exception_ptr error;
    if (failure) {
      PyErr_SetObject(py::type::handle_of(*failure).ptr(), failure->ptr());
      python_error raised;
      raised.persist();
      raised.build_message();
      error = std::make_exception_ptr(std::move(raised));
    }
    py::gil_scoped_release unlocked;
    finish(error);
    if (future_state_.exchange(kCompleted) == kHandedOut) --pending_futures;
    error ? future_->setError(error) : future_->markCompleted(results_);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    constexpr std::chrono::milliseconds kBetweenSignals(100);
    std::unique_lock lock(mutex_);
    for (auto left = timeout == kNoTimeout ? timeout.max() : timeout;
         !cv_.wait_for(lock, std::min(left, kBetweenSignals), [&] { return completed_; });) {
      if (left <= kBetweenSignals) {
        throw backend_error(c10::str(name_, " did not finish within ", timeout.count(), " ms."));
      }
      left -= kBetweenSignals;
      lock.unlock();
      run_signal_handlers();
      lock.lock();
    }
    if (exception_) std::rethrow_exception(exception_);
    lock.unlock();
    synchronize();
    return true;
  }
  void synchronize() override {
    future_->waitAndThrow();
    Work::synchronize();
  }
  bool isCompleted() override {
    if (!Work::isCompleted()) return false;
    future_->wait();
    return true;
  }
  void blockCurrentStream() override { wait(kNoTimeout); }
  int sourceRank() const override { return source < 0 ? Work::sourceRank() : source; }
  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto unseen = kUnseen;
    if (future_state_.compare_exchange_strong(unseen, kHandedOut)) ++pending_futures;
    return future_;
  }

  int source = -1;

 private:
  static c10::DistBackendError backend_error(const std::string& message) {
    return {{__func__, __FILE__, __LINE__}, message};
  }

  enum FutureState { kUnseen, kHandedOut, kCompleted };

  std::atomic<FutureState> future_state_ = kUnseen;
  const std::string name_;
  const std::vector<at::Tensor> results_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_;
};

struct BackendOptions final : c10d::Backend::Options {
  BackendOptions() : Options("hccl") {}
};

// Each call goes to a method of the Python subclass, which keeps itself alive until `_close`.
class PythonBackend final : public versions::Backend {
  using Tensor = at::Tensor;
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Sizes = std::vector<int64_t>;
  using Work = c10::intrusive_ptr<c10d::Work>;

  // `read` turns the method's result into a C++ value, under the GIL.
  template <class Read, class... Args>
  auto call(Read read, const char* method, const Args&... args) {
    py::gil_scoped_acquire gil;
    TORCH_CHECK_WITH(DistBackendError, !closed_, "This hccl process group has been destroyed.");
    auto self = py::cast(this, py::return_value_policy::reference);
    return read(self.attr(method)(py::cast(args, py::return_value_policy::copy)...));
  }
  template <class T>
  static c10::intrusive_ptr<T> share(const py::object& object) {
    return c10::intrusive_ptr<T>::reclaim_copy(object.cast<T*>());
  }
  template <class... Args>
  Work start(const char* method, const Args&... args) {
    return call(share<Completion>, method, args...);
  }
  template <class Options, class... Args>
  Work collective(const char* name, const Options& options, const Args&... args) {
    return start("_collective", std::string(name), versions::is_async(options),
                 options.timeout.count(), args...);
  }
  template <class... Args>
  void tell(const char* method, const Args&... args) {
    if (!closed_) call([](const py::object&) {}, method, args...);
  }

  std::atomic<bool> closed_ = false;

 public:
  PythonBackend(int rank, int size) : Backend(rank, size) {}

  const std::string getBackendName() const override { return "hccl"; }
  bool supportsCoalescing() const override { return true; }
  bool supportsSplitting() const override { return true; }
  void startCoalescing() override { tell("_begin_batch"); }
  Work endCoalescing() override { return start("_end_batch"); }
  void setTimeout(std::chrono::milliseconds timeout) override { tell("_set_default_timeout", timeout); }
  void shutdown() override { tell("_close", true), closed_ = true; }
  void abort() override { tell("_close", false), closed_ = true; }
  void setSequenceNumberForGroup() override {}  // every rank counts from zero
  uint64_t getSequenceNumberForGroup() override {
    return call([](const py::object& count) { return count.cast<uint64_t>(); }, "_count");
  }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return call(share<BackendOptions>, "_copy_options");
  }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& o) override {
    return call(share<PythonBackend>, "_split", store, ranks, versions::group_name(*o), o->timeout);
  }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& o) override {
    return collective("broadcast", o, tensors, o.rootRank);
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& o) override {
    return collective("all_reduce", o, tensors, o.reduceOp);
  }
  Work allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& o) override {
    return collective("all_reduce_coalesced", o, tensors, o.reduceOp);
  }
  Work reduce(Tensors& tensors, const c10d::ReduceOptions& o) override {
    return collective("reduce", o, tensors, o.reduceOp, o.rootRank);
  }
  Work allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& o) override {
    return collective("all_gather", o, outputs, inputs);
  }
  Work _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& o) override {
    return collective("all_gather_into_tensor", o, output, input);
  }
  Work allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& o) override {
    return collective("all_gather_into_tensor_coalesced", o, outputs, inputs);
  }
  Work gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& o) override {
    return collective("gather", o, outputs, inputs, o.rootRank);
  }
  Work scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& o) override {
    return collective("scatter", o, outputs, inputs, o.rootRank);
  }
  Work reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& o) override {
    return collective("reduce_scatter", o, outputs, inputs, o.reduceOp);
  }
  Work _reduce_scatter_base(Tensor& output, Tensor& input,
                            const c10d::ReduceScatterOptions& o) override {
    return collective("reduce_scatter_tensor", o, output, input, o.reduceOp);
  }
  Work reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::ReduceScatterOptions& o) override {
    return collective("reduce_scatter_tensor_coalesced", o, outputs, inputs, o.reduceOp);
  }
  Work alltoall_base(Tensor& output, Tensor& input, Sizes& output_rows, Sizes& input_rows,
                     const c10d::AllToAllOptions& o) override {
    return collective("all_to_all_single", o, output, input, output_rows, input_rows);
  }
  Work alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& o) override {
    return collective("all_to_all", o, outputs, inputs);
  }
  Work barrier(const c10d::BarrierOptions& o) override { return collective("barrier", o); }
  Work send(Tensors& tensors, int peer, int tag) override {
    return start("_message", true, tensors, peer, tag);
  }
  Work recv(Tensors& tensors, int peer, int tag) override {
    return start("_message", false, tensors, peer, tag);
  }
  Work recvAnysource(Tensors& tensors, int tag) override {
    return start("_message", false, tensors, std::optional<int>(), tag);
  }
};

}  // namespace

void bind_process_group(py::module_& m) {
  auto c10d = py::module_::import("torch._C._distributed_c10d");
  // A pybind11 of another ABI than PyTorch's does not know its classes, and cannot derive from them.
  const bool knows_c10d = py::detail::get_type_info(typeid(c10d::Backend));
  m.attr("KNOWS_C10D") = knows_c10d;
  if (!knows_c10d) {
    auto new_class = py::module_::import("types").attr("new_class");
    for (auto* name : {"Completion", "BackendOptions", "Backend"}) m.attr(name) = new_class(name);
    return;
  }
  py::class_<Completion, c10::intrusive_ptr<Completion>>(m, "Completion", c10d.attr("Work"))
      .def(py::init<std::string, std::vector<at::Tensor>, std::vector<c10::Device>>())
      .def("_complete", &Completion::complete)
      .def_readwrite("_source", &Completion::source);
  py::class_<BackendOptions, c10::intrusive_ptr<BackendOptions>>(
      m, "BackendOptions", c10d.attr("Backend").attr("Options"))
      .def(py::init<>());
  py::class_<PythonBackend, c10::intrusive_ptr<PythonBackend>>(m, "Backend", c10d.attr("Backend"))
      .def(py::init<int, int>());
}

}  // namespace npu
