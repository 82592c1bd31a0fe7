#include <atomic>
#include <memory>
#include <thread>

#include "sim/runtime_call.hpp"

using sim::Machine;
using sim::Point;
using sim::runtime_call;
using sim::Scheduler;

namespace {

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
int global_captures = 0;

void query(const Point& point) {
  if (global_captures > 0 && capture_mode != cudaStreamCaptureModeRelaxed) {
    Machine::get().violation("a query has invalidated a graph capture");
  }
  if (!Scheduler::reached(point)) throw sim::Status{cudaErrorNotReady};
  Scheduler::observe(point);
}

// By value, as the original may change while the mutex is released.
void synchronize(Machine& machine, Point point) {  // NOLINT(performance-unnecessary-value-param)
  machine.scheduler.wait(point);
  Scheduler::observe(point);
}

const Point& recorded_point(Machine& machine, cudaEvent_t event) {
  const std::optional<Point>& point = machine.scheduler.event(event).recorded;
  if (!point)
    machine.refuse(cudaErrorInvalidValue, "an event that was never recorded orders nothing");
  return *point;
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return runtime_call(__func__, [&](Machine& machine) {
    *stream =
        machine.scheduler.create_stream(machine.bind_current_gpu(), flags != cudaStreamNonBlocking);
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.bind_current_gpu();
    machine.scheduler.destroy_stream(stream);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call(__func__, [&](Machine& machine) {
    query(machine.scheduler.tail(machine.scheduler.stream(stream)));
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(__func__, [&](Machine& machine) {
    synchronize(machine, machine.scheduler.tail(machine.scheduler.stream(stream)));
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return runtime_call(__func__, [&](Machine& machine) {
    Scheduler::join(machine.scheduler.stream(stream).tail, recorded_point(machine, event));
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

// Every capture is taken for one in the strictest mode.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.scheduler.stream(stream).capturing = true;
    ++global_captures;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.scheduler.stream_even_if_capturing(stream).capturing = false;
    --global_captures;
    *graph = nullptr;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t /*graph*/) {
  return runtime_call(__func__, [](Machine&) {});
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime_call(__func__, [&](Machine& machine) {
    *status = machine.scheduler.stream_even_if_capturing(stream).capturing
                  ? cudaStreamCaptureStatusActive
                  : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return runtime_call(__func__, [&](Machine& machine) {
    auto finished = std::make_shared<std::atomic<bool>>(false);
    machine.scheduler.enqueue(machine.scheduler.stream(stream), [=, started = false]() mutable {
      if (!std::exchange(started, true)) {
        std::thread([=] {
          function(argument);
          *finished = true;
        }).detach();
      }
      return finished->load();
    });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return runtime_call(__func__, [&](Machine& machine) {
    *event = machine.scheduler.create_event(machine.bind_current_gpu());
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.bind_current_gpu();
    machine.scheduler.destroy_event(event);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(__func__, [&](Machine& machine) {
    sim::Event& record = machine.scheduler.event(event);
    sim::Stream& queue = machine.scheduler.stream(stream);
    if (record.gpu != queue.gpu) {
      machine.refuse(cudaErrorInvalidResourceHandle,
                     "an event was recorded on another GPU's stream");
    }
    record.recorded = machine.scheduler.tail(queue);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call(__func__, [&](Machine& machine) { query(recorded_point(machine, event)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call(
      __func__, [&](Machine& machine) { synchronize(machine, recorded_point(machine, event)); });
}
