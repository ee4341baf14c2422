# Writes OUTPUT, which defines kernels::embedded_wgsl() from the .wgsl files under FOLDER.
# Bytes, not string literals, because MSVC limits the length of those.
file(GLOB_RECURSE files RELATIVE "${FOLDER}" "${FOLDER}/*.wgsl")
set(number 0)
foreach(file IN LISTS files)
  file(READ "${FOLDER}/${file}" bytes HEX)
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
  string(REGEX REPLACE "^([^/]+/)?(.*)\\.wgsl$" "\\2" name "${file}")
  string(APPEND arrays "static const char kFile${number}[] = {${bytes}0};\n")
  string(APPEND entries "{\"${name}\", kFile${number}},")
  math(EXPR number "${number} + 1")
endforeach()
file(WRITE "${OUTPUT}" "#include \"kernels/codegen/wgsl_text.h\"
${arrays}
const std::map<std::string_view, std::string_view>& torchwick::kernels::embedded_wgsl() {
  static const std::map<std::string_view, std::string_view> files = {${entries}};
  return files;
}
")
