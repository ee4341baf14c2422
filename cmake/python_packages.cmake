# Finds the headers and libraries that come in Python packages. Torch's own CMake package is not used: it demands a
# CUDA toolkit whenever torch was built with one.

function(ask_python variable code)
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0 "${Python_EXECUTABLE}" -W ignore -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

function(find_python_package variable name)
  ask_python(folder "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])")
  file(TO_CMAKE_PATH "${folder}" folder)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

function(find_torch_version variable folder)
  file(STRINGS "${folder}/version.py" line REGEX "^__version__")
  string(REGEX MATCH "[0-9]+\\.[0-9]+" version "${line}")
  if(version VERSION_LESS 2.11)
    message(FATAL_ERROR "torchwick needs torch 2.11 or later, not ${version}")
  endif()
  set(${variable} ${version} PARENT_SCOPE)
endfunction()

function(find_torch_libraries variable folder)
  foreach(name c10 torch_cpu torch_python)
    find_library(library_${name} ${name} PATHS "${folder}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
    list(APPEND found "${library_${name}}")
  endforeach()
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

find_python_package(TORCH_FOLDER torch)
find_python_package(WGPU_FOLDER wgpu)
set(TORCH_FOLDERS "${TORCH_FOLDER}")
# A wheel also serves those that scripts/fetch_torches.py has put into this folder.
if(DEFINED ENV{TORCHWICK_OTHER_TORCHES})
  file(REAL_PATH "$ENV{TORCHWICK_OTHER_TORCHES}" others)
  file(GLOB others "${others}/*/torch")
  list(APPEND TORCH_FOLDERS ${others})
endif()

# The core and its extension use the fmt and pybind11 that torch ships, copied apart so that they see no header of torch's.
file(COPY "${TORCH_FOLDER}/include/fmt" "${TORCH_FOLDER}/include/pybind11" DESTINATION "${CMAKE_BINARY_DIR}/header_only")
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/dawn_header.py" "${CMAKE_BINARY_DIR}/header_only"
                COMMAND_ERROR_IS_FATAL ANY)
