#include "python/waiting.h"

#include <pybind11/chrono.h>
#include <signal.h>
#include <sys/syscall.h>
#include <torch/csrc/Exceptions.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "python/bindings.h"

namespace npu {
namespace {

std::atomic<double> last_interrupt = 0;
std::atomic<void (*)(int)> python_handler = nullptr;

void note_interrupt(int number) {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  last_interrupt = now.tv_sec + now.tv_nsec * 1e-9;
  python_handler.load()(number);
}

// `signal.signal` removes our handler, so this is called often. It goes in front of the first one
// that it saw and no other, because another might call ours in turn.
void watch_for_interrupts() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_flags & SA_SIGINFO || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  if (!python_handler) python_handler = action.sa_handler;
  if (action.sa_handler != python_handler) return;
  action.sa_handler = &note_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

bool finishes_within(c10d::Work& work, std::chrono::milliseconds timeout) {
  auto* thread = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    work.wait(timeout);
  } catch (...) {
    error = std::current_exception();
  }
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {  // Python is exiting, and unwinding this thread would abort the process
    for (;;) pause();
  }
  if (!error) return true;
  if (!work.isCompleted()) return false;
  if (auto failure = work.exception()) std::rethrow_exception(failure);
  return true;
}

}  // namespace

void run_signal_handlers() {
  if (syscall(SYS_gettid) != getpid()) return;
  py::gil_scoped_acquire gil;
  if (!PyErr_CheckSignals()) return;
  python_error raised;
  raised.persist();
  throw raised;
}

void bind_waiting(py::module_& m) {
  m.def("watch_for_interrupts", &watch_for_interrupts);
  m.def("last_interrupt", [] { return last_interrupt.load(); });
  m.def("has_pending_futures", [] { return pending_futures > 0; });
  m.def("finishes_within", &finishes_within);
}

}  // namespace npu
