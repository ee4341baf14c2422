#include "torch/device/profiler.h"

#if __has_include(<torch/csrc/profiler/standalone/privateuse1_profiler.h>)

#define USE_KINETO
#define KINETO_NAMESPACE libkineto
#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include "runtime/timeline.h"

namespace torchwick::backend {
namespace {

using libkineto::ActivityType;

class ProfilerSession final : public libkineto::IActivityProfilerSession {
 public:
  void start() override { runtime::timeline().start(); }
  void stop() override { kernels_ = runtime::timeline().stop(); }
  void pushCorrelationId(uint64_t id) override { runtime::Timeline::causes().push_back(id); }
  void popCorrelationId() override {
    if (!runtime::Timeline::causes().empty()) runtime::Timeline::causes().pop_back();
  }

  void processTrace(libkineto::ActivityLogger& logger) override { processTrace(logger, {}, 0, 0); }
  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_op, int64_t /*start*/,
                    int64_t /*end*/) override {
    for (const runtime::TimedKernel& kernel : kernels_) {
      trace_->emplace_activity(trace_->span, ActivityType::CONCURRENT_KERNEL, kernel.name);
      libkineto::GenericTraceActivity& activity = *trace_->activities.back();
      activity.startTime = kernel.start;
      activity.endTime = kernel.end;
      activity.id = static_cast<int32_t>(trace_->activities.size());
      if (find_op) activity.linked = find_op(static_cast<int32_t>(kernel.cause));
      activity.log(logger);
    }
  }

  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(trace_); }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::vector<std::string> errors() override { return {}; }

 private:
  std::vector<runtime::TimedKernel> kernels_;
  std::unique_ptr<libkineto::CpuTraceBuffer> trace_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  using Activities = std::set<ActivityType>;
  using Session = std::unique_ptr<libkineto::IActivityProfilerSession>;

  const std::string& name() const override { return name_; }
  const Activities& availableActivities() const override { return activities_; }
  Session configure(const Activities& wanted, const libkineto::Config& /*config*/) override {
    return wanted.contains(ActivityType::PRIVATEUSE1_RUNTIME) ? std::make_unique<ProfilerSession>() : nullptr;
  }
  Session configure(int64_t /*start*/, int64_t /*duration*/, const Activities& wanted,
                    const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "webgpu";
  Activities activities_ = {ActivityType::CONCURRENT_KERNEL};
};

}  // namespace

void register_profiler() { torch::profiler::impl::RegisterPrivateUse1Profiler<Profiler>(); }

}  // namespace torchwick::backend

#else

void torchwick::backend::register_profiler() {}

#endif
