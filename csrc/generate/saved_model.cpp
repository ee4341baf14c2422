#include "generate/saved_model.h"

#include <algorithm>
#include <future>

#include "base/error.h"
#include "generate/inputs.h"
#include "weights/loader.h"

namespace torchwick::generate {

SavedModel::SavedModel(const std::vector<Part>& parts) {
  for (const Part& part : parts) {
    const auto loaded = std::make_shared<runtime::LoadedModule>(plan::Module::open(part.module));
    parts_.push_back({{{}, part.caches, part.in_host, part.first_programs}, loaded, loaded->contents(), {loaded, 0}});
  }
}

void SavedModel::build_shaders() {
  for (const Loaded& part : parts_) part.loaded->build_shaders(part.given.first_programs);
}

// A head borrows its model's embedding and output layer, which then have one source.
void SavedModel::load_weights() {
  struct Job {
    const plan::Buffer* weight;
    bool in_host;
    std::vector<std::pair<Loaded*, std::string>> users = {};
  };
  std::vector<Job> jobs;
  for (Loaded& part : parts_) {
    for (const auto& entry : part.module.buffers) {
      const plan::Buffer& buffer = entry.second;
      if (!buffer.is_weight) continue;
      auto job = std::ranges::find_if(jobs, [&](const Job& each) {
        return each.weight->source.starts == buffer.source.starts && each.weight->source == buffer.source;
      });
      if (job == jobs.end()) {
        job = jobs.insert(job, {&buffer, part.given.in_host.contains(entry.first)});
        weight_bytes_ += buffer.type.bytes;
      }
      job->users.emplace_back(&part, entry.first);
    }
  }
  // A disk is fastest in the file's order.
  std::ranges::sort(jobs, {},
                    [](const Job& job) { return std::tie(job.weight->source.files, job.weight->source.starts); });
  weights::Loader loader;
  for (const Job& job : jobs) {
    if (is_cancelled_) fail("loading was cancelled");
    runtime::Memory* memory = weights_.emplace_back(loader.load(*job.weight, job.in_host)).get();
    for (const auto& [part, name] : job.users)
      part->instance.bind(name, {memory, part->module.buffers.at(name).type, 0});
    loaded_bytes_ += job.weight->type.bytes;
  }
}

void SavedModel::make_variables(const std::map<std::string, Tokens>& contents) {
  runtime::Runtime& runtime = instance(0).runtime();
  for (Loaded& part : parts_) {
    for (const auto& [name, buffer] : part.module.buffers) {
      if (buffer.is_weight || buffer.type.may_grow) continue;
      const bool is_state = name.starts_with(kRecurrentState);
      runtime::Block& block = (is_state ? part.state : variables_)[name];
      const bool is_new = !block;
      if (is_new) block = runtime.allocate(buffer.type.bytes);
      part.instance.bind(name, {block.get(), buffer.type, 0});
      // A conversation clears its recurrent state itself.
      if (!is_new || is_state) continue;
      const Tokens zeros(contents.contains(name) ? 0 : ceil_div(buffer.type.bytes, 4));
      runtime.upload(*block, 0, bytes_of(contents.contains(name) ? contents.at(name) : zeros));
    }
  }
}

void SavedModel::load(const std::map<std::string, Tokens>& contents) {
  std::future<void> shaders = std::async(std::launch::async, &SavedModel::build_shaders, this);
  load_weights();
  make_variables(contents);
  shaders.get();
}

// A buffer at a time, so that the old and the new cache never both exist.
void SavedModel::grow(int32_t slots) {
  runtime::Runtime& runtime = instance(0).runtime();
  for (Loaded& part : parts_) {
    for (const Cache& cache : part.given.caches) {
      const auto page_for = [&](int32_t count) {
        return std::min(count, cache.most_slots) / Cache::kUnitSlots * cache.unit_bytes;
      };
      const int64_t old_page = page_for(capacity_);
      const int64_t page = page_for(slots);
      if (slots == 0) {
        part.instance.unbind(cache.name);
        part.state.erase(cache.name);
      }
      if (page <= old_page) continue;
      plan::BufferType type = part.module.buffers.at(cache.name).type;
      type.bytes = cache.pages * page;
      runtime::Block larger = runtime.allocate(type.bytes);
      if (!larger->segments.empty()) fail<Unsaved>("a cache of {} slots exceeds a buffer", slots);
      if (old_page > 0)
        runtime.copy_rows({part.state[cache.name].get(), 0, old_page}, old_page, *larger, page, cache.pages);
      part.instance.bind(cache.name, {larger.get(), type, 0});
      part.state[cache.name] = std::move(larger);
    }
  }
  capacity_ = slots;
}

}  // namespace torchwick::generate
