// Runs our own kernels. It knows no operator: Python plans a call once for each combination of
// shapes, strides and dtypes, and the launcher replays that plan.
#pragma once

#include "bridge/dispatch.h"
#include "runtime/layout.h"

namespace npu {

// The mirror of `Plan` in _kernels/plan.py, which explains the fields.
struct Plan {
  static constexpr int64_t kComplaintsSlot = -1, kNoSlot = -2;

  struct Buffer {
    std::vector<int64_t> sizes, strides;
    at::ScalarType dtype;
    bool zeroed, blocked;
    at::Tensor constant;
  };
  struct Launch {
    uintptr_t function;
    std::vector<int64_t> slots, words;
    int64_t tasks, threads;
  };

  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
  std::vector<int64_t> results;
  std::vector<std::string> complaints;
  std::shared_ptr<const Layout> layout;  // of the blocked buffers
};

using Words = c10::SmallVector<int64_t, 64>;
// Appends all that a planner may look at. False for a value that no kernel takes.
bool describe(const c10::IValue& value, Words& words);

// A kernel throws this, before it has written anything, to leave the call to ATen or to Python.
struct Declined {};

// A call whose private arguments are all whole storages of one layout, so none needs unpacking.
// A matrix may be transposed.
struct Blocking {
  std::shared_ptr<const Layout> layout;
  std::vector<int64_t> slots;
  bool inherited;  // whether new results take the layout

  static std::optional<Blocking> of(at::ArrayRef<c10::IValue> arguments, bool inherited);
};

class Launcher {
 public:
  // Returns null to leave the call to ATen.
  using Planner =
      std::function<std::shared_ptr<Plan>(at::ArrayRef<c10::IValue>, c10::Device, const Blocking*, bool)>;

  // A kind of call is planned only once it has come `patience` times. Large calls count for more.
  Launcher(Planner planner, int64_t patience) : planner_(std::move(planner)), patience_(patience) {}

  std::shared_ptr<const Plan> plan(at::ArrayRef<c10::IValue> arguments, c10::DeviceIndex device,
                                   const Blocking* blocking = nullptr, bool wants_contiguous = false);
  // New results are npu tensors. Arguments may be aliases, or npu tensors in a base format or in
  // the plan's layout.
  c10::SmallVector<at::Tensor, 2> run(const Plan& plan, at::ArrayRef<c10::IValue> arguments,
                                      c10::DeviceIndex device);
  int64_t runs() const { return runs_; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  struct Tally {
    size_t kind = 0;
    int64_t calls = 0;
  };
  bool is_frequent(size_t kind, at::ArrayRef<c10::IValue> arguments);

  Planner planner_;
  const int64_t patience_;
  std::vector<Tally> tallies_;  // a kind that comes once must not push a plan out
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Plan>, Hash, std::equal_to<>> plans_;
  std::atomic<int64_t> runs_{0};
};

void launch_on_cpu(const Plan::Launch& launch, const int64_t* words);

// Forward-mode and batching rules assume the shapes that ATen's backward kernels return.
bool kernels_suspended();
// Leaves this thread's operators to ATen, or stops doing so. Returns the earlier setting.
bool suspend_kernels(bool suspended);

void set_copy_launcher(std::shared_ptr<Launcher> launcher);
// Between engine tensors of one dtype and shape.
void transfer_lanes(Direction direction, const at::Tensor& packed, const at::Tensor& unpacked,
                    c10::DeviceIndex device);

}  // namespace npu
