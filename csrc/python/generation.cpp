#include <cstring>

#include "generate/background_step.h"
#include "generate/buckets.h"
#include "generate/generator.h"
#include "generate/module_backend.h"
#include "python/bindings.h"

namespace torchwick::python {
namespace {

using generate::Bias;
using generate::Config;
using generate::Generator;
using generate::Picture;
using generate::PlanKey;
using generate::Request;
using generate::Sampling;
using generate::Session;
using generate::Tokens;

template <class Word>
std::vector<Word> words_of(std::span<const std::byte> bytes) {
  std::vector<Word> words(bytes.size() / sizeof(Word));
  std::memcpy(words.data(), bytes.data(), bytes.size());
  return words;
}

void bind_config(py::module_& module) {
  py::enum_<generate::DraftMethod>(module, "DraftMethod")
      .value("NONE", generate::DraftMethod::None)
      .value("LOOKUP", generate::DraftMethod::Lookup)
      .value("HEAD", generate::DraftMethod::Head)
      .value("ASSISTANT", generate::DraftMethod::Assistant);
  // clang-format off
  record<generate::Config>(module, "Config")
      FIELD(Config, sequences) FIELD(Config, vocabulary) FIELD(Config, batch_tokens) FIELD(Config, chunk_tokens)
      FIELD(Config, context) FIELD(Config, block_size) FIELD(Config, tables) FIELD(Config, few_keys)
      FIELD(Config, most_bound_slots) FIELD(Config, is_encoder) FIELD(Config, is_recurrent) FIELD(Config, snapshots)
      FIELD(Config, samples) FIELD(Config, projected_rows) FIELD(Config, is_lockstep) FIELD(Config, has_replicas)
      FIELD(Config, draft_method) FIELD(Config, most_drafts) FIELD(Config, adapts_drafts)
      FIELD(Config, drafter_is_recurrent) FIELD(Config, drafter_context) FIELD(Config, shortest_match)
      FIELD(Config, longest_match) FIELD(Config, thought_start) FIELD(Config, thought_end)
      FIELD(Config, natural_thought_end) FIELD(Config, has_few_buckets) FIELD(Config, rings)
      FIELD(Config, costs_its_reach)
      .def_property_readonly("widest_chunk", &generate::widest_chunk)
      .def_property_readonly("table_width", &generate::table_width)
      .def_property_readonly("tally_width", &generate::tally_width)
      .def_property_readonly("state_rows", &generate::StateRows::count)
      .def_property_readonly("prefill_row", &generate::StateRows::prefill_row)
      .def_property_readonly("chosen_column", &generate::SequenceRow::chosen)
      .def_property_readonly("sequence_width", &generate::SequenceRow::width);
  record<generate::Bias>(module, "Bias")
      FIELD(Bias, token) FIELD(Bias, value) FIELD(Bias, prefix) FIELD(Bias, first) FIELD(Bias, end);
  record<generate::Sampling>(module, "Sampling")
      FIELD(Sampling, biases) FIELD(Sampling, thinking_budget) FIELD(Sampling, repetition_penalty)
      FIELD(Sampling, presence_penalty) FIELD(Sampling, frequency_penalty) FIELD(Sampling, penalized_from)
      FIELD(Sampling, allowed) FIELD(Sampling, temperature) FIELD(Sampling, min_p_first) FIELD(Sampling, top_k)
      FIELD(Sampling, top_p) FIELD(Sampling, min_p_last) FIELD(Sampling, seed) FIELD(Sampling, counter)
      FIELD(Sampling, stride) FIELD(Sampling, keeps_logits) FIELD(Sampling, keeps_scores)
      .def_property_readonly("has_penalties", &generate::Sampling::has_penalties);
  record<generate::Picture>(module, "Picture") FIELD(Picture, first) FIELD(Picture, end) FIELD(Picture, offset_before);
  record<generate::Request>(module, "Request")
      FIELD(Request, text) FIELD(Request, prompt_length) FIELD(Request, max_length) FIELD(Request, computed)
      FIELD(Request, start) FIELD(Request, offsets) FIELD(Request, sampling) FIELD(Request, pictures)
      FIELD(Request, second_text) FIELD(Request, drafter_start) FIELD(Request, drafter_computed);
  record<Generator::Options>(module, "GeneratorOptions")
      FIELD(Generator::Options, end_tokens) FIELD(Generator::Options, padding) FIELD(Generator::Options, reviews)
      FIELD(Generator::Options, rope_changes_at) FIELD(Generator::Options, restarts_after);
  py::class_<generate::PlanKey>(module, "PlanKey")
      FIELD(PlanKey, rows) FIELD(PlanKey, width) FIELD(PlanKey, reach) FIELD(PlanKey, of_drafter)
      FIELD(PlanKey, has_one_capacity) FIELD(PlanKey, keeps_scores) FIELD(PlanKey, draws)
      .def_property_readonly("kind", &generate::PlanKey::kind_name)
      .def_property_readonly("name", &generate::PlanKey::name);
  // clang-format on
}

void bind_layouts(py::module_& module) {
  module.attr("MOST_DRAFTS") = generate::DraftPolicy::kMostDrafts;
  module.attr("MOST_AXES") = generate::kMostAxes;
  module.attr("NO_LIMIT") = generate::kNoLimit;
  module.attr("NARROWEST_CHUNK") = generate::kNarrowestChunk;
  module.attr("FEW_CHUNK_WIDTHS") = generate::kFewChunkWidths;
  module.attr("RANKED_SCORES") = generate::kRankedScores;
  module.attr("HEADER_FIELDS") = generate::PassHeader::kFields;
  module.attr("PREFILL_FIELDS") = generate::PrefillToken::kFields;
  module.attr("DECODE_FIELDS") = generate::DecodeRow::kFields;
  module.attr("CHOICE_FIELDS") =
      std::tuple(generate::ChoiceRow::kLongFields, generate::ChoiceRow::kFields, generate::ChoiceRow::kRealFields);
  module.attr("SEQUENCE_COLUMNS") =
      std::tuple(generate::SequenceRow::kLength, generate::SequenceRow::kAccepted, generate::SequenceRow::kTokens);
  module.def("token_bucket", &generate::token_bucket);
  module.def("round_up_coarsely", &generate::round_up_coarsely, py::arg("count"), py::arg("smallest"),
             py::arg("per_doubling") = 2);
}

// Python's hooks. They must not lead back to the session, since its collector cannot see through this.
Session::Hooks hooks_of(const py::object& hooks) {
  const auto hook = [&]<class Signature>(const char* name) {
    return hooks.attr(name).cast<std::function<Signature>>();
  };
  using Pairs = std::vector<std::pair<int32_t, int32_t>>;
  return {
      .grow = hook.template operator()<void(int32_t)>("grow"),
      .see_scores =
          [see = hook.template operator()<void(Pairs)>("see_scores")](std::span<const generate::Choice> choices) {
            Pairs pairs;
            for (const generate::Choice& choice : choices) pairs.emplace_back(choice.sequence, choice.number);
            see(pairs);
          },
      .run_picture =
          [run = hook.template operator()<void(generate::PlanKey, Tokens, int32_t, int32_t, int32_t)>("run_picture")](
              const generate::Pass& pass, std::span<const std::byte> input) {
            run(pass.key, words_of<int32_t>(input), pass.spans[0].sequence, pass.spans[0].start, pass.spans[0].count);
          },
      .agree = hook.template operator()<Tokens(Tokens)>("agree")};
}

struct WithBackend {
  generate::ModuleBackend backend;
};

// It owns its backend, which has to be made first.
struct DeviceSession : WithBackend, Session {
  DeviceSession(const generate::Config& config, runtime::Instance& target, runtime::Instance* drafter,
                generate::ModuleBackend::Trace trace, const py::object& hooks,
                const generate::DraftPolicy::Costs& costs)
      : WithBackend{{target, drafter, std::move(trace)}}, Session(config, backend, hooks_of(hooks), costs) {}
};

generate::Batch batch_of(const Tokens& sequences, const Tokens& tokens, const Tokens& drafts) {
  generate::Batch batch;
  for (size_t i = 0; i < sequences.size(); ++i)
    batch.entries.push_back({sequences[i], tokens.at(i), drafts.empty() ? 0 : drafts.at(i)});
  return batch;
}

void forward_batch(Session& session, const Tokens& sequences, const Tokens& tokens, const Tokens& drafts) {
  session.forward(batch_of(sequences, tokens, drafts));
}

int64_t sample_with_grammars(Session& session, const std::map<int32_t, std::string>& masks) {
  std::vector<std::vector<uint32_t>> words;
  Session::Grammars grammars;
  for (const auto& [sequence, bytes] : masks)
    grammars[sequence] = words.emplace_back(words_of<uint32_t>(std::as_bytes(std::span(bytes))));
  return session.sample(grammars);
}

// For each entry its tokens and its count of drafts, and then the entries that failed.
std::tuple<std::vector<Tokens>, Tokens, std::vector<size_t>> result_as_lists(Session& session, int64_t step) {
  std::tuple<std::vector<Tokens>, Tokens, std::vector<size_t>> lists;
  auto& [tokens, drafts, failed] = lists;
  for (generate::Outcome& outcome : session.result(step)) {
    if (outcome.has_failed) failed.push_back(tokens.size());
    tokens.push_back(std::move(outcome.tokens));
    drafts.push_back(outcome.drafts);
  }
  return lists;
}

// Taking the interpreter's lock at each token lets Ctrl-C stop the loop.
void run_generator(Generator& generator, const py::object& observer) {
  const py::gil_scoped_release released;
  generator.run([&](std::span<const generate::Token> tokens) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (observer.is_none()) return std::vector<size_t>();
    return observer(Tokens(tokens.begin(), tokens.end())).cast<std::vector<size_t>>();
  });
}

void bind_session(py::module_& module) {
  const py::class_<runtime::Instance> instance(module, "Instance");
  py::class_<Session>(module, "SessionBase")
      .def("add", &Session::add)
      .def("remove", &Session::remove)
      .def("add_blocks", [](Session& self, int32_t sequence, int32_t table,
                            const Tokens& blocks) { self.add_blocks(sequence, table, blocks); })
      .def("put_tokens", [](Session& self, int32_t sequence, int32_t slot,
                            const Tokens& tokens) { self.put_tokens(sequence, slot, tokens); })
      .def("use_adapter", &Session::use_adapter)
      .def("restore_snapshot", &Session::restore_snapshot)
      .def("save_snapshot", &Session::save_snapshot)
      .def("text", [](const Session& self, int32_t sequence) { return self.sequence(sequence).text; })
      .def("drafter_computed",
           [](const Session& self, int32_t sequence) { return self.sequence(sequence).drafter_computed; })
      .def("capacity", &Session::capacity)
      .def("reserve", &Session::reserve)
      .def("slots_for_prefill", &Session::slots_for_prefill)
      .def("prepare", &Session::prepare, py::arg("end"), py::arg("with_drafts"), WithoutGil())
      .def("warm_up", &Session::warm_up, WithoutGil())
      .def("forward", &forward_batch, WithoutGil())
      .def("spans",
           [](const Session& self) {
             std::vector<std::array<int32_t, 3>> spans;
             for (const generate::Span& span : self.spans()) spans.push_back({span.start, span.count, span.row});
             return spans;
           })
      .def("sample", &sample_with_grammars, WithoutGil())
      .def("result", &result_as_lists, WithoutGil())
      .def("drafts", &Session::drafts, WithoutGil())
      .def("draft_costs", &Session::draft_costs);
  py::class_<DeviceSession, Session>(module, "Session", py::multiple_inheritance())
      .def(py::init<const generate::Config&, runtime::Instance&, runtime::Instance*, generate::ModuleBackend::Trace,
                    const py::object&, const generate::DraftPolicy::Costs&>(),
           py::keep_alive<1, 3>(), py::keep_alive<1, 4>());
  // Its destructor waits for a thread that may need the interpreter's lock, to trace a plan.
  py::class_<generate::BackgroundStep>(module, "BackgroundStep", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](Session& session, const Tokens& sequences, const Tokens& tokens, const Tokens& drafts) {
             return generate::BackgroundStep(session, batch_of(sequences, tokens, drafts));
           }),
           py::keep_alive<1, 2>())
      .def("wait", &generate::BackgroundStep::wait, WithoutGil());
  py::class_<Generator>(module, "Generator")
      .def(py::init([](DeviceSession& session, const Generator::Options& options) {
             return std::make_unique<Generator>(session, session.backend, options);
           }),
           py::keep_alive<1, 2>())
      .def("prefill_to", &Generator::prefill_to, WithoutGil())
      .def("prefill", &Generator::prefill, WithoutGil())
      .def("run", &run_generator)
      .def("tokens", &Generator::tokens)
      .def("gains", &Generator::gains);
}

}  // namespace

void bind_generation(py::module_& module) {
  bind_config(module);
  bind_layouts(module);
  bind_session(module);
}

}  // namespace torchwick::python
