#include "runtime/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include "runtime/chip.h"
#include "runtime/guard.h"
#include "runtime/launch_mode.h"

namespace npu {
namespace {

constexpr uint64_t kOffsetStep = 4;

class Generator final : public c10::GeneratorImpl {
 public:
  // It has no dispatch key. With one, it would draw a call on CPU tensors to the bridge, away from
  // the CPU's kernel that refuses it.
  explicit Generator(c10::DeviceIndex device) : GeneratorImpl({kNPU, device}, {}) {}

  void set_current_seed(uint64_t seed) override {
    if (graphs::current_capture()) {
      if (seed == current_seed()) return;
      chip.judge(Rule::kReseedInCapture, "");
    }
    *state_ = {seed, 0};
  }
  uint64_t current_seed() const override { return (*state_)[0]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return current_seed();
  }
  void set_offset(uint64_t offset) override {
    check_offset(offset);
    (*state_)[1] = offset;
  }
  uint64_t get_offset() const override { return (*state_)[1]; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    State shown = *state_;
    if (auto* capture = graphs::current_capture()) shown[1] = captured_offset(*capture);
    auto bytes = at::detail::empty_cpu({sizeof shown}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &shown, sizeof shown);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == 16 || bytes.numel() == 8, "RNG state is wrong size: it has ",
                bytes.numel(), " bytes, and an npu generator takes 16, or 8 for the seed alone.");
    State given{};
    std::memcpy(&given, bytes.data(), bytes.numel());
    check_offset(given[1]);
    set_current_seed(given[0]);
    auto* capture = graphs::current_capture();
    if (!capture) return set_offset(given[1]);
    uint64_t step = given[1] - std::exchange(captured_offset(*capture), given[1]);
    if (step) capture->add_chore("set_rng_state", device().index(), [state = state_, step] { (*state)[1] += step; });
  }

  // These two share the state itself, and do not copy it.
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto other = c10::make_intrusive<Generator>(device().index());
    other->state_ = state_;
    return other;
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& source) override {
    const auto* other = dynamic_cast<const Generator*>(source.get());
    TORCH_CHECK(other, "Expected a NPU Generator, but got one on ", source->device(), ".");
    state_ = other->state_;
  }

  // In a capture, an offset counts from wherever the generator stands when a replay begins.
  uint64_t& captured_offset(graphs::Capture& capture) const { return capture.generator_offsets[state_]; }

 private:
  using State = std::array<uint64_t, 2>;  // seed, offset

  static void check_offset(uint64_t offset) {
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4, but is ", offset);
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    *copy->state_ = *state_;
    return copy;
  }

  std::shared_ptr<State> state_ = std::make_shared<State>(State{c10::default_rng_seed_val, 0});
};

// SplitMix64. Stored RNG states must keep giving the same numbers, so this may not change.
uint64_t split_mix(uint64_t& state) {
  uint64_t z = state += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

uint64_t derived_seed(const at::Generator& source) {
  uint64_t seed = source.current_seed(), mixed = split_mix(seed) ^ source.get_offset();
  return split_mix(mixed);
}

void advance(at::Generator& source) { source.set_offset(source.get_offset() + kOffsetStep); }

// The Mersenne Twister keeps 32 bits of a seed, so two of 65,000 operators would draw the same
// numbers. Fill its whole state instead.
at::Generator cpu_generator(uint64_t seed) {
  at::mt19937_data_pod data{seed, /*left_=*/1, /*seeded_=*/true, /*next_=*/0, {}};
  for (auto& word : data.state_) word = split_mix(seed) >> 32;
  auto generator = at::detail::createCPUGenerator();
  auto* impl = generator.get<at::CPUGeneratorImpl>();
  auto twister = impl->engine();
  twister.set_data(data);
  impl->set_engine(twister);
  return generator;
}

const at::AcceleratorHooksInterface& engine_hooks() {
  return at::globalContext().getAcceleratorHooksInterface(engine.type);
}

std::recursive_mutex borrowing;

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(resolve_device(device));
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* generators = [] {
    graphs::Direct direct;
    auto* all = new std::array<at::Generator, kMaxDevices>;
    for (int index = 0; index < kMaxDevices; ++index) {
      ((*all)[index] = at::make_generator<Generator>(index)).seed();
    }
    return all;
  }();
  return (*generators)[resolve_device(device)];
}

at::Generator derive_generator(const std::optional<at::Generator>& given, c10::DeviceIndex device) {
  at::Generator source = given && given->defined() ? *given : default_generator(device);
  TORCH_CHECK(source.device().type() == kNPU,
              "Expected a 'npu' device type for generator but found '", source.device().type(), "'");
  std::unique_lock lock(source.mutex());
  uint64_t seed = derived_seed(source);
  advance(source);
  lock.unlock();
  if (engine.is_cpu()) return cpu_generator(seed);
  auto generator = engine_hooks().getNewGenerator(engine.device(device).index());
  generator.set_current_seed(seed);
  return generator;
}

void count_captured_draw(const at::Generator& generator, uint64_t amount) {
  if (auto* capture = graphs::launch_mode.capture) generator.get<Generator>()->captured_offset(*capture) += amount;
}

BorrowedGenerator::BorrowedGenerator(c10::DeviceIndex device)
    : lock_(borrowing),
      ours_(default_generator(device)),
      theirs_(engine_hooks().getDefaultGenerator(engine.device(device).index())),
      seed_(theirs_.current_seed()),
      offset_(theirs_.get_offset()) {
  theirs_.set_current_seed(derived_seed(ours_));
}

BorrowedGenerator::~BorrowedGenerator() {
  if (theirs_.get_offset() != 0) {
    std::lock_guard lock(ours_.mutex());
    advance(ours_);
  }
  theirs_.set_current_seed(seed_);
  theirs_.set_offset(offset_);
}

}  // namespace npu
