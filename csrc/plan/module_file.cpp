// A saved module: a signature, a hash of the rest, and then each field in the order of `visit`.

#include <cstring>
#include <utility>

#include "base/error.h"
#include "plan/module.h"

namespace torchwick::plan {
namespace {

// Its number changes with any field.
constexpr std::string_view kSignature = "torchwick module 2\n";

// FNV-1a.
uint64_t hash_of(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

// Each type lists its fields once, for both directions.
void visit(auto& archive, Shader& it) { archive(it.name, it.source, it.writable, it.uses_tensor_cores); }
void visit(auto& archive, Binding& it) { archive(it.buffer, it.offset, it.bytes); }
void visit(auto& archive, GrowingCache& it) { archive(it.binding, it.bytes); }
void visit(auto& archive, Dispatch& it) {
  archive(it.shader, it.bindings, it.parameters, it.workgroups, it.work, it.may_do_far_less, it.cache,
          it.scattered_reads);
}
void visit(auto& archive, Plan& it) { archive(it.argument_count, it.scratch_bytes, it.dispatches); }
void visit(auto& archive, Program::Temporary& it) { archive(it.bytes, it.device); }
void visit(auto& archive, Program::Part& it) { archive(it.device, it.plan, it.buffers); }
void visit(auto& archive, Program::Operand& it) { archive(it.buffer, it.device, it.bytes); }
void visit(auto& archive, Program::HostCall& it) {
  if (it.function) fail("a module that calls a function of the host cannot be saved");
  archive(it.input, it.output);
}
void visit(auto& archive, Program::Stage& it) { archive(it.parts, it.calls, it.made, it.dropped, it.pauses); }
void visit(auto& archive, Program& it) { archive(it.arguments, it.temporaries, it.stages, it.input_bytes); }
void visit(auto& archive, std::pair<int64_t, int64_t>& it) { archive(it.first, it.second); }
void visit(auto& archive, Grid& it) { archive(it.address, it.bits, it.rows, it.columns); }
void visit(auto& archive, PackedMatrix& it) {
  archive(it.rows, it.columns, it.levels, it.scales, it.zeros, it.scale_dtype, it.scales_divide, it.added_to_zeros);
}
void visit(auto& archive, Source& it) {
  archive(it.files, it.piece_bytes, it.starts, it.axes, it.matrices, it.stored, it.kept, it.change, it.contents);
}
void visit(auto& archive, Buffer& it) {
  archive(it.type.dtype, it.type.blocks, it.type.bytes, it.type.may_grow, it.device, it.is_weight, it.source);
}

template <class Type>
concept Number = std::is_arithmetic_v<Type> || std::is_enum_v<Type>;

class Writer {
 public:
  std::string bytes;

  void operator()(const auto&... fields) { (put(fields), ...); }

 private:
  void put(const Number auto& number) { bytes.append(reinterpret_cast<const char*>(&number), sizeof(number)); }

  void put(const std::string& text) {
    put(text.size());
    bytes += text;
  }

  void put(const std::filesystem::path& path) { put(std::vector(path.native().begin(), path.native().end())); }

  template <class Item>
  void put(const std::vector<Item>& items) {
    put(items.size());
    for (const Item& item : items) put(item);
  }

  template <class Item>
  void put(const std::map<std::string, Item, std::less<>>& items) {
    put(items.size());
    for (const auto& [name, item] : items) (*this)(name, item);
  }

  template <class Item>
  void put(const std::optional<Item>& item) {
    put(item.has_value());
    if (item) put(*item);
  }

  void put(const std::shared_ptr<const Program>& program) { put(*program); }

  // Layers and buckets share their shaders, so each is written once.
  void put(const std::shared_ptr<const Shader>& shader) {
    const auto [entry, is_new] = shaders_.try_emplace(shader->source, shaders_.size());
    put(entry->second);
    if (is_new) put(*shader);
  }

  template <class Record>
  requires(!Number<Record>) void put(const Record& record) { visit(*this, const_cast<Record&>(record)); }

  std::map<std::string_view, size_t> shaders_;
};

// The hash has vouched for the bytes.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  void operator()(auto&... fields) { (get(fields), ...); }

  template <class Type>
  Type next() {
    Type value{};
    get(value);
    return value;
  }

 private:
  std::string_view take(size_t count) { return std::exchange(rest_, rest_.substr(count)).substr(0, count); }

  void get(Number auto& number) { take(sizeof(number)).copy(reinterpret_cast<char*>(&number), sizeof(number)); }
  void get(std::string& text) { text = take(next<size_t>()); }

  void get(std::filesystem::path& path) {
    const auto units = next<std::vector<std::filesystem::path::value_type>>();
    path = std::filesystem::path::string_type(units.begin(), units.end());
  }

  template <class Item>
  void get(std::vector<Item>& items) {
    for (auto left = next<size_t>(); left > 0; --left) items.push_back(next<Item>());
  }

  template <class Item>
  void get(std::map<std::string, Item, std::less<>>& items) {
    for (auto left = next<size_t>(); left > 0; --left) get(items[next<std::string>()]);
  }

  template <class Item>
  void get(std::optional<Item>& item) {
    if (next<bool>()) item = next<Item>();
  }

  void get(std::shared_ptr<const Program>& program) { program = std::make_shared<const Program>(next<Program>()); }

  void get(std::shared_ptr<const Shader>& shader) {
    const auto number = next<size_t>();
    if (number == shaders_.size()) shaders_.push_back(std::make_shared<const Shader>(next<Shader>()));
    shader = shaders_.at(number);
  }

  template <class Record>
  requires(!Number<Record>) void get(Record& record) { visit(*this, record); }

  std::string_view rest_;
  std::vector<std::shared_ptr<const Shader>> shaders_;
};

}  // namespace

std::string Module::save() const {
  Writer body;
  body(buffers, programs);
  Writer hash;
  hash(hash_of(body.bytes));
  return std::string(kSignature) + hash.bytes + body.bytes;
}

Module Module::open(std::string_view bytes) {
  const size_t header = kSignature.size() + sizeof(uint64_t);
  if (bytes.size() < header || !bytes.starts_with(kSignature))
    fail("this version of torchwick has not saved the module");
  Reader reader(bytes.substr(kSignature.size()));
  if (reader.next<uint64_t>() != hash_of(bytes.substr(header))) fail("the saved module is damaged");
  Module module;
  reader(module.buffers, module.programs);
  return module;
}

}  // namespace torchwick::plan
