#include "kernels/codegen/wgsl_text.h"

#include <algorithm>
#include <cctype>
#include <span>
#include <vector>

#include "base/error.h"

namespace torchwick::kernels {
namespace {

using Lines = std::span<const std::string_view>;

std::vector<std::string_view> split(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    pieces.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + separator.size(), text.size()));
  }
  return pieces;
}

std::string_view leading_name(std::string_view text) {
  const auto ends_name = [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; };
  return text.substr(0, std::ranges::find_if(text, ends_name) - text.begin());
}

int64_t value_of(std::string_view name, const Defines& defines) {
  const auto found = defines.find(name);
  if (found == defines.end()) fail("the WGSL template uses {}, which is not defined", name);
  return found->second;
}

std::string substitute(std::string_view line, const Defines& defines) {
  std::string text;
  for (size_t sign = line.find('$'); sign != std::string_view::npos; sign = line.find('$')) {
    const size_t braces = line[sign + 1] == '{' ? 1 : 0;
    const std::string_view name = leading_name(line.substr(sign + 1 + braces));
    text += fmt::format("{}{}", line.substr(0, sign), value_of(name, defines));
    line.remove_prefix(sign + 1 + name.size() + 2 * braces);
  }
  return text += line;
}

// The first `#else` or `#end` that belongs to the block which `lines` continues.
size_t end_of_branch(Lines lines) {
  int depth = 0;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (depth == 0 && (lines[i] == "#else" || lines[i] == "#end")) return i;
    if (lines[i].starts_with("#if") || lines[i].starts_with("#for")) ++depth;
    if (lines[i] == "#end") --depth;
  }
  fail("the WGSL template lacks an #end");
}

void expand(Lines lines, Defines& defines, std::string& text) {
  while (!lines.empty()) {
    const std::string line = substitute(lines.front(), defines);
    lines = lines.subspan(1);
    if (!line.starts_with('#')) {
      (text += line) += '\n';
      continue;
    }
    const Lines body = lines.first(end_of_branch(lines));
    const bool has_else = lines[body.size()] == "#else";
    lines = lines.subspan(body.size() + 1);
    const Lines otherwise = lines.first(has_else ? end_of_branch(lines) : 0);
    if (has_else) lines = lines.subspan(otherwise.size() + 1);

    const std::vector<std::string_view> words = split(line, " ");
    const int64_t value = value_of(words.back(), defines);
    if (words[0] == "#if") {
      expand(value != 0 ? body : otherwise, defines, text);
      continue;
    }
    for (int64_t step = 0; step < value; ++step) {
      defines[std::string(words[1])] = step;
      expand(body, defines, text);
    }
  }
}

using Declarations = std::map<std::string_view, std::string_view>;

// By file. Blank lines part the declarations of a library file.
std::map<std::string_view, Declarations> index_library() {
  std::map<std::string_view, Declarations> files;
  for (const auto& [file, text] : embedded_wgsl()) {
    if (!file.starts_with("lib/") && !file.starts_with("variants/")) continue;
    Declarations& declarations = files[file.starts_with("lib/") ? "lib" : file];
    for (const std::string_view paragraph : split(text, "\n\n")) {
      for (const std::string_view line : split(paragraph, "\n")) {
        if (line.starts_with("fn ") || line.starts_with("const ") || line.starts_with("struct ")) {
          declarations[leading_name(line.substr(line.find(' ') + 1))] = paragraph;
        }
      }
    }
  }
  return files;
}

// Takes what it links out of `unlinked`.
void link(std::string_view code, Declarations& unlinked, std::string& text) {
  while (!code.empty()) {
    const std::string_view name = leading_name(code);
    const size_t skipped = code.starts_with("//") ? code.find('\n') : std::max<size_t>(name.size(), 1);
    code.remove_prefix(std::min(skipped, code.size()));
    const auto found = unlinked.extract(name);
    if (found.empty()) continue;
    link(found.mapped(), unlinked, text);
    text += fmt::format("{}\n\n", found.mapped());
  }
}

}  // namespace

std::string expand_template(std::string_view text, const Defines& defines) {
  Defines scope = defines;
  std::string expanded;
  expand(split(text, "\n"), scope, expanded);
  return expanded;
}

std::string library_for(std::string_view code, std::span<const std::string_view> variants) {
  static const auto kFiles = index_library();
  Declarations unlinked = kFiles.at("lib");
  for (const std::string_view variant : variants) {
    for (const auto& [name, paragraph] : kFiles.at(variant)) unlinked[name] = paragraph;
  }
  std::string text;
  link(code, unlinked, text);
  return text;
}

}  // namespace torchwick::kernels
